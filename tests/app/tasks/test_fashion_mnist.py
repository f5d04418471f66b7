import gzip
import hashlib
import http.server
import struct
import threading
from functools import partial

import numpy as np
import pytest

import fedsieve
from fedsieve.tasks import fashion_mnist as files
from fedsieve_common.errors import TaskError

IMAGES = np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8)
CONTENTS = {
    "t10k-images-idx3-ubyte": struct.pack(">4I", 0x803, 6, 28, 28) + IMAGES.tobytes(),
    "t10k-labels-idx1-ubyte": struct.pack(">2I", 0x801, 6) + bytes(range(6)),
}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A machine with no package and an empty cache, and the data on a loopback server."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    for name, content in CONTENTS.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(content))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(files, "SOURCE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(files, "DEBIAN_FOLDER", tmp_path / "absent")
        monkeypatch.setattr(
            files, "SHA256", {name: hashlib.sha256(data).hexdigest() for name, data in CONTENTS.items()}
        )
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield folder
        server.shutdown()


def test_a_download_is_cached(mirror):
    assert np.array_equal(files.load(None, training=False)[0], IMAGES)
    for path in mirror.iterdir():
        path.unlink()
    assert files.load(None, training=False)[1].tolist() == list(range(6))


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    name = "t10k-images-idx3-ubyte"
    (mirror / f"{name}.gz").write_bytes(gzip.compress(CONTENTS[name][::-1]))
    with pytest.raises(TaskError, match="wrong checksum"):
        files.load(None, training=False)
    assert not list(tmp_path.glob(f"cache/**/{name}"))


def test_a_given_folder_is_read_packed_or_not_and_damage_is_named(mirror):
    name = "t10k-images-idx3-ubyte"
    assert np.array_equal(files.load(mirror, training=False)[0], IMAGES)
    (mirror / name).write_bytes(CONTENTS[name][:-5])
    with pytest.raises(TaskError, match="not a whole IDX file"):
        files.load(mirror, training=False)
    with pytest.raises(TaskError, match="neither train-images"):
        files.load(mirror, training=True)


@pytest.mark.skipif(not files.DEBIAN_FOLDER.exists(), reason="Debian's dataset-fashion-mnist is not installed")
@pytest.mark.parametrize("task", ["fashion-mnist", "fashion-mnist-cnn"])
def test_the_built_in_models_learn_on_a_fiftieth_of_the_bytes(task):
    result = fedsieve.simulate(task=task, rounds=6, workers=4, evaluate_every=6, processes=1, progress=False)
    assert result.metrics["accuracy"] > 0.65
    assert result.summary["bytes"]["dense"] > 50 * (result.summary["bytes"]["up"] + result.summary["bytes"]["down"])
