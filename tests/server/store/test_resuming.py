"""The run folder after crashes, damage and changes of mind."""

from dataclasses import replace

import pytest

import fedsieve
from fedsieve_common.errors import ConfigError, StoreError
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.run_store import RunStore
from tests.support import toy

SETTINGS = {
    "workers": 6,
    "training": {"steps": 2},
    "server": {"optimizer": "momentum"},
    "attack": {"kind": "label-flip"},
    "processes": 1,
    "progress": False,
}


def simulate(out, rounds, task=toy.task, **settings):
    return fedsieve.simulate(task, out=out, rounds=rounds, **SETTINGS | settings)


def outcomes(result):
    return [(record["round"], record["digest"], record["verdicts"]) for record in result.history]


def contents(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file() and path.name != "lock"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("unbroken"), 12)


@pytest.fixture
def crashed(tmp_path, monkeypatch):
    """The folder as `kill -9` would leave it just after round 6."""
    commit = RunStore.commit

    def commit_and_copy(store, step, line, memos):
        commit(store, step, line, memos)
        if step.round == 6:
            (tmp_path / "live").copy(tmp_path / "crashed")

    with monkeypatch.context() as patch:
        patch.setattr(RunStore, "commit", commit_and_copy)
        simulate(tmp_path / "live", 6)
    return RunFolder(tmp_path / "crashed")


def test_raising_rounds_continues_a_finished_run_with_its_detector_history(tmp_path, unbroken):
    first = simulate(tmp_path, 5)
    again = simulate(tmp_path, 5)
    longer = simulate(tmp_path, 12)
    assert again.history == first.history == longer.history[:5]
    assert outcomes(longer) == outcomes(unbroken)
    assert longer.summary["bytes"]["up"] == sum(record["bytes"]["up"] for record in longer.history)


@pytest.mark.parametrize("torn", ["journal", "history", "both", "neither"])
def test_a_torn_last_record_is_recovered_from(crashed, unbroken, torn):
    files = {"journal": [crashed.segments()[-1]], "history": [crashed.history], "neither": []}
    for path in files.get(torn, files["journal"] + files["history"]):
        path.write_bytes(path.read_bytes()[:-25])
    assert outcomes(simulate(crashed.path, 12)) == outcomes(unbroken)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: flip_a_byte(folder.snapshots()[-1]), r"snapshot-.*damaged"),
        (lambda folder: folder.snapshots()[-1].write_bytes(b""), r"snapshot-.*damaged"),
        (lambda folder: folder.snapshots()[-1].unlink(), r"snapshot-.*damaged"),
        (lambda folder: flip_a_byte(folder.segments()[-1]), r"steps-.*damaged"),
        (lambda folder: folder.segments()[-1].unlink(), r"lost the rounds"),
        (lambda folder: folder.manifest.write_text("{"), r"run.json is damaged"),
    ],
)
def test_damage_is_named_and_nothing_is_destroyed(crashed, damage, message):
    damage(crashed)
    before = contents(crashed)
    with pytest.raises(StoreError, match=message):
        simulate(crashed.path, 12)
    assert contents(crashed) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training": {"steps": 3}}, "training.steps was 2 and is now 3"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"task": toy.wider}, r"0\.weight \[65, 16\]"),
    ],
)
def test_a_changed_config_or_model_is_refused_and_nothing_is_destroyed(crashed, change, message):
    before = contents(crashed)
    with pytest.raises(ConfigError, match=message):
        simulate(crashed.path, 12, **change)
    assert contents(crashed) == before


def test_a_run_that_committed_nothing_may_be_tried_with_other_settings(tmp_path):
    with pytest.raises(fedsieve.FedsieveError, match="no samples"):
        simulate(tmp_path, 2, replace(toy.task, data=lambda site: []))
    assert simulate(tmp_path, 2, seed=5).summary["rounds"] == 2


def test_somebody_elses_model_is_not_overwritten(tmp_path):
    (tmp_path / "model.safetensors").write_text("precious")
    with pytest.raises(StoreError, match="choose another --out"):
        simulate(tmp_path, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_the_state_stays_within_a_few_models(tmp_path):
    task = replace(toy.task, model=lambda: toy.mlp(4000), test_data=None)
    settings = {"workers": 1, "attack": None, "server": {}, "compression": {"ratio": 16}}
    for rounds in (40, 47, 200):
        simulate(tmp_path, rounds, task, **settings)
        folder = RunFolder(tmp_path)
        assert sum(path.stat().st_size for path in folder.state.iterdir()) < 3.5 * folder.model.stat().st_size
