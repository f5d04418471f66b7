import sys

import pytest

from fedsieve.run_spec import RunSpec
from fedsieve.simulation import ray_engine
from fedsieve.simulation.ray_engine import Sources
from fedsieve_common.config.loading import load_config
from fedsieve_common.errors import TaskError

TRAVEL = ["task.py", "helper.py", "nets/__init__.py", "nets/deep/small.py"]
STAY = ["patients.csv", "ann.invite", "nets/weights.pt", ".venv/lib/site.py", "scripts/other.py"]


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in TRAVEL + STAY:
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(f"# {name}")
    return RunSpec(load_config(None, {"task": f"{tmp_path}/project/task.py:mine", "rounds": 1, "workers": 1}))


def test_only_importable_python_travels(spec):
    assert Sources.of(spec).files == {name: f"# {name}".encode() for name in TRAVEL}


def test_a_node_uses_its_own_files_only_if_they_are_the_same(spec, tmp_path):
    packed = Sources.of(spec)
    assert packed.unpack(tmp_path / "spare") == tmp_path / "project"
    (tmp_path / "project/helper.py").write_text("# stale")
    folder = packed.unpack(tmp_path / "spare")
    assert (folder / "helper.py").read_text() == "# helper.py"
    assert packed.relocated(spec, folder).config.task == f"{tmp_path}/spare/task.py:mine"


def test_too_much_is_refused(spec, monkeypatch):
    monkeypatch.setattr(ray_engine, "MAX_SOURCE_BYTES", 20)
    with pytest.raises(TaskError, match="a folder of its own"):
        Sources.of(spec)
