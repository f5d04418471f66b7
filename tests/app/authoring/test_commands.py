"""`init`, `check` and `compare`."""

import json
import re

import pytest
import typer
from typer.testing import CliRunner

from fedsieve.cli import authoring
from fedsieve.tasks.loading import forget_files
from fedsieve_common.errors import ConfigError, TaskError
from fedsieve_common.model.user_code import user_traceback
from tests.support.own_model import simulate

TASK = """
import dataclasses, fedsieve, torch
from torch import nn
from tests.support.toy import blobs, mlp, task as toy
task = dataclasses.replace(toy, {hooks})
"""


@pytest.fixture
def fedsieve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    for command in (authoring.init, authoring.check, authoring.compare):
        app.command()(command)

    def invoke(*arguments):
        forget_files()
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    yield invoke
    forget_files()


@pytest.fixture
def project(tmp_path):
    def write(hooks=""):
        (tmp_path / "task.py").write_text(TASK.format(hooks=hooks))
        (tmp_path / "run.toml").write_text('task = "task.py"\nrounds = 3\nworkers = 3\ntraining.steps = 3\n')
        return "run.toml"

    return write


def test_what_init_writes_runs_as_it_is(fedsieve):
    assert "fedsieve run 'mön projet/fedsieve.toml'" in fedsieve("init", "mön projet")
    assert fedsieve("check", "mön projet/fedsieve.toml").endswith("The task is ready.\n")
    assert simulate("mön projet/fedsieve.toml").metrics["accuracy"] > 0.85


@pytest.mark.parametrize("name", ["task.py", "fedsieve.toml"])
def test_init_never_overwrites(fedsieve, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ConfigError, match="never overwrites"):
        fedsieve("init", ".")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_check_tells_the_bytes_that_a_run_then_sends(fedsieve, project, tmp_path):
    output = fedsieve("check", project("model=lambda: mlp(20)"))
    assert "424 parameters" in output and "200 samples" in output and "(float32[16, 16], int64[16])" in output
    assert {path.name for path in tmp_path.iterdir()} == {"task.py", "run.toml"}
    up, down = map(int, re.search(r"(\d+) B up and (\d+) B down", output).groups())
    sent = simulate("run.toml", rounds=1).history[0]["bytes"]
    assert (3 * up, 3 * down) == (sent["payload_up"], sent["payload_down"])


def test_a_site_checks_its_own_data_with_only_the_task_file(fedsieve, project, tmp_path):
    project("data=lambda site: blobs(0, int(site.path.read_text()) + site.index), test_data=lambda: 1 / 0")
    (tmp_path / "mine.txt").write_text("30")
    assert "site 7 has 37 samples" in fedsieve("check", "task.py", "--data", "mine.txt", "--site", "7")
    with pytest.raises(ConfigError, match="does not exist"):
        fedsieve("check", "task.py", "--data", "other.txt")
    with pytest.raises(ConfigError, match="0 to 2"):
        fedsieve("check", "run.toml", "--site", "3")


@pytest.mark.parametrize(
    ("hooks", "finding"),
    [
        ("train=lambda model, batches: None", "WARNING +that step changed no weight"),
        ("loss=lambda model, batch: model[0](batch[0]).mean()", "WARNING +2.weight, 2.bias got no gradient"),
        ("test_data=None", "WARNING +the task has no test_data"),
        (
            "data=lambda site: blobs(0, 50 + 100 * site.index)",
            'WARNING +sites hold from 50 to 250.*weighting = "samples"',
        ),
        ("train=lambda model, batches: torch.manual_seed(batches.round)", "WARNING +training calls torch.manual_seed"),
        ("train=lambda model, batches: 'done'", r"WARNING +what train\(\) returns is not used"),
        ("train=lambda model, batches: 0", "never read its batches.*for batch in batches"),
        ("train=lambda model, batches: 0, schedule=lambda *_: 0.5", "lr=batches.lr"),
        ("train=lambda model, batches: 0, optimizer=torch.optim.SGD", "add `optimizer = batches.optimizer`"),
        ("train=lambda model, batches: setattr(model[0], 'in_features', 3)", "Local +training changes 0.in_features"),
        ("local=['2']", "WARNING +.*validation_data"),
        ("validation_data=lambda site: blobs(7)", "Held out +before training, accuracy"),
        ("model=lambda: (torch.seed(), mlp())[1]", "Download +5.4 kB"),
    ],
)
def test_check_points_out(fedsieve, project, hooks, finding):
    assert re.search(finding, fedsieve("check", project(hooks)))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ("data=lambda site: []", "no samples"),
        ("data=lambda site: (torch.full((9, 16), torch.nan), torch.zeros(9).long())", "Look for NaN in the data"),
        ("model=lambda: nn.Linear(16, 1)", "two classes or more"),
        ("model=lambda: mlp().requires_grad_(False)", "nothing to train"),
        ("model=lambda: nn.LazyLinear(4)", "not initialised yet"),
        ("model=lambda sizes=[8, 9]: mlp(sizes.pop())", "another model each time"),
        ("metrics=lambda model, batch: {'each': batch[1]}", "take its mean"),
        (
            "model=lambda: mlp().insert(0, nn.Linear(16, 16).requires_grad_(False)), "
            "train=lambda model, batches: model[0].bias.add_(1)",
            "left frozen.*shared=",
        ),
    ],
)
def test_check_refuses(fedsieve, project, hooks, message):
    with pytest.raises(TaskError, match=message):
        fedsieve("check", project(hooks))


@pytest.mark.parametrize("hooks", ["loss=lambda model, batch: batch[2]", "data=undefined", "data=="])
def test_a_traceback_starts_in_the_user_s_file(fedsieve, project, hooks):
    with pytest.raises(TaskError) as caught:
        fedsieve("check", project(hooks))
    assert re.findall(r'File ".*/(.*)", line (\d+)', user_traceback(caught.value)) == [("task.py", "5")]


def test_compare_sets_a_run_beside_its_uncompressed_twin(fedsieve, project, tmp_path):
    output = fedsieve("compare", project(), "--out", "both", "--seeds", "2", "--processes", "1", "--set", "seed=4")
    means = []
    for arm, scheme in (("uncompressed", "none"), ("subspace", "subspace")):
        runs = [json.loads((tmp_path / f"both/{arm}-seed-{seed}/summary.json").read_text()) for seed in (4, 5)]
        alone = simulate(
            "run.toml", rounds=3, seed=5, training={"steps": 3, "lr": 0.05}, compression={"scheme": scheme}
        )
        assert runs[1]["metrics"] == alone.metrics
        means.append(50 * sum(run["metrics"]["accuracy"] for run in runs))
    row = next(line for line in output.splitlines() if line.startswith("accuracy")).split()
    assert [float(cell.rstrip("%")) for cell in row[1:4]] == pytest.approx([*means, means[1] - means[0]], abs=0.011)


def test_compare_needs_compression_and_a_metric(fedsieve, project, tmp_path):
    with pytest.raises(ConfigError, match="nothing to compare"):
        fedsieve("compare", project(), "--set", "compression.scheme=none")
    with pytest.raises(TaskError, match="no metric"):
        fedsieve("compare", project("test_data=None"), "--processes", "1")
    assert not (tmp_path / "runs").exists()
