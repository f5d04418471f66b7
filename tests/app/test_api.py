"""`fedsieve.run` and `fedsieve.simulate` as scripts and notebooks call them."""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

import fedsieve
from fedsieve_common.errors import ConfigError, TaskError
from tests.support.own_model import same_weights, simulate
from tests.support.toy import blobs, task

CELL = """
import asyncio, json, torch, fedsieve
print("top level")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 2))

    def forward(self, inputs):
        return self.layers(inputs)

class Points(torch.utils.data.Dataset):
    def __init__(self, seed):
        self.inputs = torch.randn(60, 4, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], int(self.inputs[index].sum() > 0)

task = fedsieve.Task(model=Net, data=lambda site: Points(site.index), test_data=lambda: Points(99))
settings = dict(rounds=3, workers=3, training={"steps": 5, "lr": 0.3}, progress=False)

def show(result):
    print(json.dumps([type(result.model) is Net, result.metrics["accuracy"], result.history[-1]["digest"]]))

show(fedsieve.simulate(task, processes=1, **settings))
"""
SCRIPT = CELL + "show(fedsieve.simulate(task, processes=2, **settings))"
NOTEBOOK = CELL + "async def cell():\n    show(fedsieve.run(task, **settings))\nasyncio.run(cell())"


@pytest.mark.parametrize("arguments", [["script.py"], ["-c", NOTEBOOK]], ids=["script", "notebook"])
def test_classes_from_main_reach_other_processes_with_no_main_guard(tmp_path, arguments):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("top level") == 1
    here, elsewhere = map(json.loads, done.stdout.splitlines()[1:])
    assert here == elsewhere
    assert here[0] and here[1] > 0.8
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_it_works_inside_a_running_loop():
    async def cell():
        return simulate(task)

    assert same_weights(asyncio.run(cell()).model, simulate(task).model)


def test_a_result_holds_the_history_and_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = simulate(task)
    assert [record["round"] for record in result.history] == [1, 2, 3, 4, 5]
    assert result.metrics == result.history[-1]["metrics"] == result.summary["metrics"]
    assert result.out is None and not result.model.training
    assert not list(tmp_path.glob("fedsieve-*"))


def test_the_same_out_resumes(tmp_path):
    simulate(task, rounds=2, out=tmp_path)
    resumed = simulate(task, out=tmp_path)
    assert resumed.out == tmp_path
    assert same_weights(resumed.model, simulate(task).model)
    assert same_weights(simulate(task, out=tmp_path).model, resumed.model)


def test_the_caller_s_random_streams_and_threads_are_left_alone():
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item(), torch.get_num_threads()

    assert draws(lambda: None) == draws(lambda: simulate(task))


def test_it_trains_although_the_caller_has_turned_gradients_off():
    with torch.no_grad():
        assert simulate(task).metrics["accuracy"] > 0.9
        assert not torch.is_grad_enabled()


def test_a_config_may_be_a_file_a_dict_or_a_task_s_name(tmp_path):
    (tmp_path / "run.toml").write_text('task = "digits"\nrounds = 9\nworkers = 9\ntraining.batch_size = 8\n')
    sources = [tmp_path / "run.toml", str(tmp_path / "run.toml"), {"task": "digits"}, "digits"]
    first, *others = (simulate(source, rounds=1, training={"batch_size": 8}).model for source in sources)
    assert all(same_weights(first, other) for other in others)


def test_edits_to_a_task_and_its_neighbours_reach_the_next_run(tmp_path):
    text = (
        "import fedsieve, shape\nfrom tests.support.toy import blobs, mlp\n"
        "task = fedsieve.Task(lambda: mlp(shape.WIDTH + {}), lambda site: blobs(0))"
    )
    for folder, width, extra in (("a", "8", 0), ("a", "8", 1), ("a", "20", 1), ("b", "30", 0)):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "shape.py").write_text(f"WIDTH = {width}")
        (tmp_path / folder / "task.py").write_text(text.format(extra))
        assert simulate(tmp_path / folder / "task.py", rounds=1).model[0].out_features == int(width) + extra


def test_annotations_may_name_what_only_a_type_checker_imports():
    def data(site: NeverImported):  # noqa: F821
        return blobs(site.index)

    assert same_weights(simulate(replace(task, data=data)).model, simulate(task).model)


def test_a_loader_s_processes_need_no_dataset_that_pickles():
    def data(site):
        return torch.utils.data.DataLoader(blobs(site.index), 32, num_workers=1, collate_fn=lambda rows: collate(rows))

    collate = torch.utils.data.default_collate
    assert same_weights(simulate(replace(task, data=data), rounds=1).model, simulate(task, rounds=1).model)


def test_a_task_that_cannot_be_copied_says_so():
    lock = threading.Lock()
    with pytest.raises(TaskError, match="cannot be copied"):
        simulate(replace(task, data=lambda site: lock and blobs(0)), processes=2)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (task, {"round": 3}, "did you mean rounds"),
        (task, {"lr": 0.1}, r"belongs under \[training\]"),
        (task, {"processes": 0}, "at least 1"),
        (task, {"engine": "spark"}, '"local" or "ray"'),
        (torch.nn.Linear(1, 1), {}, "not Linear"),
    ],
)
def test_bad_arguments_are_named(source, settings, message):
    with pytest.raises(ConfigError, match=message) as caught:
        simulate(source, **settings)
    assert isinstance(caught.value, fedsieve.FedsieveError)
