"""Each folder in `released/` was written by a release, ended after round 5, and must keep opening. Never edit one."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedsieve
from fedsieve.report.page import write_report
from fedsieve_common.errors import ConfigError
from fedsieve_server.store.folder import RunFolder
from tests.support import toy
from tests.support.processes import history

TASK = replace(toy.task, model=lambda: nn.Sequential(nn.BatchNorm1d(16), toy.mlp()))
SETTINGS = {"workers": 4, "server": {"optimizer": "momentum"}, "training": {"steps": 2}, "processes": 1}
RELEASED = Path(__file__).with_name("released")


def frozen_task(gain):
    """`orthogonal_` draws other numbers than it did under the torch of the first release."""

    def model():
        features = nn.Linear(16, 16, bias=False).requires_grad_(False)
        nn.init.orthogonal_(features.weight, gain, generator=torch.Generator().manual_seed(0))
        return nn.Sequential(features, toy.mlp())

    return replace(toy.task, model=model)


@pytest.mark.parametrize(("name", "task"), [("format-1", TASK), ("format-1-frozen", frozen_task(1))])
def test_a_released_run_folder_reports_and_resumes(tmp_path, name, task):
    released = RELEASED / name
    out = released.copy(tmp_path / "out")
    write_report([RunFolder(out)], tmp_path / "report.html")
    result = fedsieve.simulate(task, out=out, rounds=7, progress=False, **SETTINGS)
    assert result.history[:5] == history(released)
    assert [record["round"] for record in result.history[5:]] == [6, 7]
    assert result.metrics["loss"] < result.history[0]["metrics"]["loss"]


def test_frozen_tensors_that_another_torch_drew_are_kept_through_every_resume(tmp_path):
    out = (RELEASED / "format-1-frozen").copy(tmp_path / "out")
    original = load_file(out / "model.safetensors")["0.weight"].clone()
    for rounds in (6, 7):
        result = fedsieve.simulate(frozen_task(2), out=out, rounds=rounds, progress=False, **SETTINGS)
        assert torch.equal(result.model[0].weight, original)


def test_frozen_tensors_that_cannot_be_had_name_the_cause(tmp_path):
    out = (RELEASED / "format-1-frozen").copy(tmp_path / "out")
    (out / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"frozen tensors hold other values, and the folder has no copy"):
        fedsieve.simulate(frozen_task(2), out=out, rounds=6, progress=False, **SETTINGS)
