from compression import zstd
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fedsieve
from fedsieve_common.errors import PayloadError
from fedsieve_common.model.unchanged import UnchangedWeights
from tests.support import toy
from tests.support.stage import asynchronous, staged, until

SHAPES = [(40, 7), (13,), (5, 2, 3), ()]
SIZE = 324
QUIET = {"workers": 4, "processes": 1, "progress": False}


@pytest.mark.parametrize("seed", range(20))
def test_a_step_spares_the_rows_of_this_round_and_the_weights_of_every_round(seed):
    generator, tracker, never = np.random.default_rng(seed), UnchangedWeights(SHAPES, True), np.ones(SIZE, bool)
    rows = np.repeat(np.arange(47), [7] * 40 + [13] + [6] * 5 + [1])
    for _ in range(6):
        density = generator.choice([0, 0.05, 0.5, 1])
        updates = (generator.random((3, SIZE)) < density) & (generator.random((3, 47)) < 0.4)[:, rows]
        payloads = [tracker.encode(tracker.find(update)) for update in updates]
        assert max(map(len, payloads)) <= tracker.limit
        common, changed = tracker.decode(tracker.common(payloads)), updates.any(axis=0)
        marks = np.zeros(SIZE, bool) if common is None else tracker.marks(common)
        tracker.advance(common)
        never &= ~changed
        assert np.array_equal(marks, never | (np.bincount(rows, changed) == 0)[rows])


def test_a_dense_update_costs_no_byte_and_a_steady_mask_one():
    tracker, update = UnchangedWeights([(300, 300)], True), np.ones(90_000, bool)
    assert tracker.encode(tracker.find(update)) == b""
    update[np.random.default_rng(0).random(90_000) < 0.5] = 0
    tracker.advance(tracker.find(update))
    assert len(tracker.encode(tracker.find(update))) == 1


BOMB, WHOLE = zstd.compress(bytes(1 << 24)), zstd.compress(b"\1" * 40)


@pytest.mark.parametrize(
    "payload",
    [b"\2", b"\1", b"\1junk", bytes(49), b"\1" + BOMB, b"\1" + WHOLE[:-1], b"\1" + WHOLE + b"x"],
    ids=range(7),
)
def test_a_bad_payload_is_refused(payload):
    with pytest.raises(PayloadError, match="unchanged weights"):
        UnchangedWeights(SHAPES, True).decode(payload)


class Words(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        start = torch.randn(3000, 16, generator=torch.Generator().manual_seed(0)).sign()
        self.table = nn.Embedding.from_pretrained(start, freeze=False, padding_idx=0, sparse=sparse)
        self.out = nn.Linear(16, 2)

    def forward(self, tokens):
        return self.out(self.table(tokens).sum(1))


def sentences(site):
    tokens = torch.randint(100, (300, 3), generator=torch.Generator().manual_seed(site.index)) * (1 + site.index)
    return tokens, tokens[:, 0] % 2


@pytest.mark.parametrize(
    ("sparse", "settings"),
    [
        (True, {}),
        (False, {"training": {"optimizer": "adam", "lr": 0.01}}),
        (False, {"server": {"optimizer": "adam"}, "compression": {"ratio": 256}}),
        (False, {"compression": {"scheme": "sketch"}}),
    ],
)
def test_embedding_rows_that_no_site_uses_keep_their_bits(sparse, settings):
    task = fedsieve.Task(model=lambda: Words(sparse), data=sentences)
    table = fedsieve.simulate(task, rounds=6, detection={"method": "none"}, **settings, **QUIET).model.table.weight
    used = {token * factor for token in range(1, 100) for factor in range(1, 5)}
    assert set((table != Words().table.weight).any(1).nonzero().flatten().tolist()) == used


MASK = torch.rand(2000, 16, generator=torch.Generator().manual_seed(0)) < 0.5


def pruned():
    model = toy.mlp(2000)
    model[0].weight.data *= MASK
    model[0].weight.register_hook(lambda gradient: gradient * MASK)
    return model


def test_pruned_weights_stay_zero_through_a_resume(tmp_path):
    for rounds in (2, 4):
        result = fedsieve.simulate(replace(toy.task, model=pruned), out=tmp_path, rounds=rounds, **QUIET)
        assert not result.model[0].weight[~MASK].any()
    assert result.metrics["accuracy"] > 0.9


@asynchronous
async def test_a_snapshot_tells_a_late_worker_which_weights_have_never_changed(tmp_path):
    task = replace(toy.task, model=pruned)
    async with staged(tmp_path, task, workers=3, quorum=2, join_wait=0, rounds=1000, compression={"ratio": 2}) as stage:
        stage.join_honest(2)
        await until(lambda: stage.round > 6)
        stage.join(stage.invite("late"))
        await until(lambda: "late" in stage.coordinator.totals.last["workers"])
        stage.finish_soon()
        history = await stage.finished()
    assert sum(record["bytes"]["model_down"] for record in history) == stage.replica.snapshot_size
    assert stage.workers["late"].trainer.replica.digest() == stage.replica.digest()
    assert stage.replica.unchanged.pristine.size
