"""What a user is told when their code or data is at fault, and what is kept."""

import math
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from fedsieve import Task
from fedsieve_common.errors import RunError, TaskError
from tests.support.own_model import same_weights, simulate
from tests.support.processes import history
from tests.support.toy import blobs, mlp, task


def faulty_site(site):
    if site.index == 1:
        raise KeyError("a patient's name")
    return blobs(site.index)


def test_one_site_s_exception_shows_its_traceback_and_the_run_goes_on(capsys, caplog):
    result = simulate(replace(task, data=faulty_site), workers=4)
    shown = capsys.readouterr().err
    assert shown.startswith("worker-1: Traceback")
    assert re.findall(r'File "(.*)", line \d+, in (\w+)', shown) == [(__file__, "faulty_site")]
    assert 'KeyError: "a patient\'s name"' in shown
    assert "worker-1" in caplog.text
    assert result.summary["workers"]["worker-1"]["refusal_reason"] == "failed: data(site) raised KeyError"
    assert result.history[-1]["workers"] == ["worker-0", "worker-2", "worker-3"]


def test_a_fault_common_to_all_sites_is_shown_once_and_ends_the_run(capsys):
    with pytest.raises(RunError, match=r"worker-0, worker-1, worker-2: Training raised ZeroDivisionError"):
        simulate(replace(task, loss=lambda model, batch: 1 / 0, test_data=None))
    shown = capsys.readouterr().err
    assert shown.startswith("worker-0, worker-1, worker-2: Traceback")
    assert shown.count("ZeroDivisionError") == 1


@pytest.mark.parametrize("hook", ["model", "test_data"])
def test_an_exception_on_the_coordinator_keeps_its_cause(hook):
    with pytest.raises(TaskError, match=rf"{hook}\(\) raised SystemExit") as caught:
        simulate(replace(task, **{hook: lambda: sys.exit(2)}))
    assert isinstance(caught.value.__cause__, SystemExit)


def test_a_site_with_no_samples_is_named_and_left_out():
    result = simulate(replace(task, data=lambda site: blobs(site.index, 200 if site.index else 0)), workers=4)
    assert "returned no samples" in result.summary["workers"]["worker-0"]["refusal_reason"]
    assert result.metrics["accuracy"] > 0.9


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_site_of_a_few_samples_takes_part_even_with_batch_norm(count):
    tiny = Task(
        lambda: nn.Sequential(nn.BatchNorm1d(16), mlp()),
        lambda site: blobs(site.index, 200 if site.index else count),
        task.test_data,
    )
    result = simulate(tiny, workers=4)
    assert all(len(record["workers"]) == 4 for record in result.history)
    assert result.metrics["accuracy"] > 0.9


def test_a_site_whose_data_holds_a_nan_is_named_and_the_model_stays_finite():
    def data(site):
        inputs, labels = blobs(site.index).tensors
        return TensorDataset(inputs if site.index else inputs * math.nan, labels)

    result = simulate(replace(task, data=data), workers=4)
    assert result.summary["workers"]["worker-0"]["refused"] == 5
    assert result.metrics["accuracy"] > 0.9


EXPLODING = replace(task, schedule=lambda round, rounds: 1 if round <= 3 else 1e12)


@pytest.mark.parametrize("tested", [True, False])
def test_a_diverging_run_stops_with_the_cause_and_keeps_its_last_good_model(tmp_path, tested):
    exploding = EXPLODING if tested else replace(EXPLODING, test_data=None)
    with pytest.raises(RunError, match=r"diverged.*lower training.lr.*round 3 is in"):
        simulate(exploding, out=tmp_path)
    kept = mlp()
    kept.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert same_weights(kept, simulate(task, rounds=3).model)


def test_a_run_that_blows_up_gradually_stops_before_the_loss_runs_away(tmp_path):
    inputs, _ = blobs(0).tensors
    growing = Task(
        lambda: nn.Linear(16, 1),
        lambda site: inputs,
        lambda: inputs,
        loss=lambda model, batch: model(batch).square().mean(),
    )
    with pytest.raises(RunError, match=r"diverged.*rose from"):
        simulate(growing, rounds=500, out=tmp_path, training={"lr": 0.3, "steps": 2})
    kept = nn.Linear(16, 1)
    kept.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert kept(inputs).square().mean() < 1001 * history(tmp_path)[0]["metrics"]["loss"]


def test_the_last_good_model_outlives_a_run_without_a_folder():
    with pytest.raises(RunError) as caught:
        simulate(EXPLODING)
    model = Path(str(caught.value).rpartition(" is in ")[2])
    assert load_file(model).keys() == mlp().state_dict().keys()
    assert repr(str(model.parent)) in caught.value.__notes__[0]
    shutil.rmtree(model.parent)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"model": mlp()}, "takes a function, not a Sequential"),
        ({"data": blobs(0)}, "takes a function, not a TensorDataset"),
        ({"data": lambda: blobs(0)}, r"is called as data\(site\)"),
        ({"train": lambda model, loader, optimizer: None}, r"is called as train\(model, batches\)"),
        ({"loss": nn.MSELoss()}, "Wrap the criterion"),
        ({"loss": cross_entropy}, "Wrap the criterion"),
    ],
)
def test_a_hook_of_the_wrong_kind_is_refused_at_once(hooks, message):
    with pytest.raises(TaskError, match=message):
        replace(task, **hooks)


def test_float_labels_without_a_loss_are_not_guessed_at():
    with pytest.raises(RunError, match="For regression or anything else, give Task"):
        simulate(replace(task, data=lambda site: (torch.randn(9, 16), torch.rand(9))))
