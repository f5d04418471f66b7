"""Hearings through a whole run: where the samples come from, what they change, and what the user is told."""

import dataclasses
import json

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedsieve
from fedsieve.display.status import gather_status, status_text
from fedsieve_common.errors import ConfigError, TaskError
from fedsieve_server.store.folder import RunFolder
from tests.support import toy

WORKERS = 6


def one_site_has_the_last_class(site):
    inputs, labels = toy.blobs(site.index, 400).tensors
    kept = (labels == 3) == (site.index == 0)
    return TensorDataset(inputs[kept], labels[kept])


skewed = dataclasses.replace(toy.task, data=one_site_has_the_last_class, test_data=lambda: toy.blobs(1000, 600))


def simulate(task, folder, **settings):
    defaults = {"workers": WORKERS, "rounds": 12, "processes": 1, "progress": False}
    return fedsieve.simulate(task, out=folder, **defaults | settings)


def test_the_only_site_with_a_class_is_heard_and_kept_and_everyone_is_told(tmp_path, capsys):
    result = simulate(skewed, tmp_path, progress=True)
    assert result.metrics["accuracy"] > 0.95
    assert not result.summary["persistently_flagged"]
    verdict = result.history[-1]["verdicts"]["worker-0"]
    assert verdict["outcome"] == "differs"
    assert f"the {verdict['weight']:.0%} of its difference" in verdict["reason"]
    log = capsys.readouterr().err
    assert "256 of the 600 test samples are trusted" in log
    assert "worker-0 was kept: its update is" in log
    assert f"counted worker-0 at {verdict['weight']:.0%}" in log
    status = status_text(gather_status(RunFolder(tmp_path)))
    assert "Kept, but counted for less:\n  worker-0 in" in status
    assert verdict["reason"] in status


def test_without_trusted_samples_it_is_dropped_and_the_first_flag_names_the_remedies(tmp_path, capsys):
    result = simulate(skewed, tmp_path, progress=True, detection={"reference_samples": 0})
    assert result.summary["persistently_flagged"] == ["worker-0"]
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "worker-0 was dropped" in line]
    assert "detection.trusted" in line
    assert "reference_data" in line


@pytest.mark.parametrize("compression", [{"scheme": "none"}, {"scheme": "sketch", "ratio": 4}, {"ratio": 4}], ids=str)
def test_what_counts_of_it_reaches_the_model_under_each_kind_of_codec(tmp_path, compression):
    wide = dataclasses.replace(skewed, model=lambda: toy.mlp(1024))
    assert simulate(wide, tmp_path, compression=compression).metrics["accuracy"] > 0.9


def test_a_run_that_is_resumed_among_hearings_takes_the_same_path(tmp_path):
    whole = simulate(skewed, tmp_path / "whole", rounds=8)
    simulate(skewed, tmp_path / "parts", rounds=4)
    resumed = simulate(skewed, tmp_path / "parts", rounds=8)
    for key in ("digest", "verdicts"):
        assert [record[key] for record in resumed.history] == [record[key] for record in whole.history]


def seen_by(tmp_path, count=600, workers=WORKERS, reference=None, **detection):
    """The numbers of the samples on which the coordinator took metrics, and of those on which it took only a loss."""
    tested, lost = set(), set()

    def numbered(first, count):
        return (*toy.blobs(first, count).tensors, first + torch.arange(count))

    def loss(model, batch):
        lost.update(batch[2].tolist() if len(batch) == 3 else ())
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    task = dataclasses.replace(
        skewed,
        test_data=lambda: numbered(0, count),
        reference_data=reference and (lambda: numbered(1000, reference)),
        loss=loss,
        metrics=lambda _model, batch: tested.update(batch[2].tolist()) or {},
    )
    simulate(task, tmp_path, rounds=2, workers=workers, detection=detection)
    return tested, lost - tested


@pytest.mark.parametrize(
    ("options", "tested", "trusted"),
    [
        ({}, 344, 256),
        ({"count": 100}, 50, 50),
        ({"count": 60}, 60, 0),
        ({"reference_samples": 64}, 536, 64),
        ({"reference": 90}, 600, 90),
        ({"reference_samples": 0}, 600, 0),
        ({"method": "median"}, 600, 0),
        ({"workers": 2}, 600, 0),
    ],
    ids=str,
)
def test_samples_that_steer_training_are_left_out_of_the_metrics(tmp_path, options, tested, trusted):
    assert tuple(map(len, seen_by(tmp_path, **options))) == (tested, trusted)


def test_a_task_with_no_loss_that_fedsieve_can_compute_keeps_its_test_data_and_cannot_give_trusted_samples(tmp_path):
    def train(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for (inputs,) in batches:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

    def inputs(seed=0):
        return TensorDataset(toy.blobs(seed).tensors[0])

    sizes = []
    task = fedsieve.Task(
        model=toy.mlp,
        data=lambda site: inputs(site.index),
        test_data=inputs,
        train=train,
        metrics=lambda _model, batch: sizes.append(len(batch[0])) or {},
    )
    simulate(task, tmp_path / "tested", rounds=1)
    assert sum(sizes) == 200
    with pytest.raises(TaskError, match=r"give Task\(loss="):
        simulate(dataclasses.replace(task, reference_data=inputs), tmp_path / "trusting")


def test_too_few_trusted_samples_are_refused(tmp_path):
    with pytest.raises(TaskError, match=r"reference_data\(\) returned 20 samples; a hearing needs 32"):
        simulate(dataclasses.replace(toy.task, reference_data=lambda: toy.blobs(7, 20)), tmp_path)
    with pytest.raises(ConfigError, match="needs 32 samples"):
        simulate(toy.task, tmp_path, detection={"reference_samples": 5})


def test_a_schedule_of_the_tasks_own_does_not_blind_screening(tmp_path):
    task = dataclasses.replace(toy.task, schedule=lambda round, _rounds: 1.0 if round <= 10 else 0.05)
    attack = {"kind": "label-flip", "workers": 2}
    result = simulate(task, tmp_path, workers=10, rounds=25, training={"steps": 5, "lr": 0.02}, attack=attack)
    assert all(set(record["flagged"]) >= set(result.summary["byzantine"]) for record in result.history[12:])
    assert json.loads((tmp_path / "summary.json").read_text())["detection"]["fdp"] <= 0.1
