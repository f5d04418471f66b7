"""What every attack must do, and what each one sends."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch import nn
from torch.utils.data import TensorDataset

from fedsieve.attacks.data_poisoning import with_trigger
from fedsieve.attacks.staging import byzantine_sites, stage_attack
from fedsieve_client.training import Trainer, fit
from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.config.schema import Attack, Config, Detection
from fedsieve_common.errors import TaskError
from fedsieve_common.messages import Job, Update
from fedsieve_common.registry import ATTACKS
from fedsieve_common.seeds import job_seed
from fedsieve_common.task import Task
from fedsieve_server.detection.evidence import examine
from fedsieve_server.detection.geometry import Halves
from fedsieve_server.detection.history import History

WORKERS, SEED, ROUND = 10, 3, 7
BYZANTINE = sorted(byzantine_sites(Attack(kind="ipm", workers=3), WORKERS, SEED))
HONEST = [index for index in range(WORKERS) if index not in BYZANTINE]


def samples(site):
    generator = torch.Generator().manual_seed(site.index)
    labels = torch.randint(4, (200,), generator=generator)
    return torch.randn(200, 50, generator=generator) + nn.functional.one_hot(labels, 50), labels


def make_model():
    return nn.Sequential(nn.Linear(50, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 5))


def make_trainer(data=samples, model=make_model, **hooks):
    config = Config(task="unused", rounds=20, workers=WORKERS, seed=SEED, training={"steps": 3})
    return Trainer(Task(model=model, data=lambda site: TensorDataset(*data(site)), **hooks), config.for_workers())


def job_of(index, round_number=ROUND, parts=2):
    return Job(round_number, RoundKey(1), job_seed(SEED, round_number, index), parts)


def answer(trainer, index, local_update=Trainer.train, workers=WORKERS, **job):
    return fit(trainer, job_of(index, **job), trainer.load_site(index), local_update)[0]


def deltas(local_update, index=BYZANTINE[0], trainer=None, **job):
    trainer = trainer or make_trainer()
    return local_update(trainer, job_of(index, **job), trainer.load_site(index))


def staged(kind, **options):
    return stage_attack(Attack(kind=kind, workers=3, **options))


def sent(*arguments, **options):
    return np.array([part.weights.copy() for part in deltas(*arguments, **options)])


@pytest.fixture(scope="module")
def honest():
    return np.array([sent(Trainer.train, index) for index in HONEST])


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("kind", list(ATTACKS))
def test_an_attack_is_well_formed_and_does_not_depend_on_its_process(kind, parts):
    trainer, shared = make_trainer(), staged(kind)
    answer(trainer, BYZANTINE[0], shared, round_number=ROUND - 1, parts=parts)
    together = [answer(trainer, index, shared, parts=parts) for index in BYZANTINE]
    alone = answer(make_trainer(), BYZANTINE[-1], staged(kind), parts=parts)
    assert isinstance(alone, Update)
    assert len(alone.parts) == parts
    assert alone == together[-1]
    assert alone.parts != answer(trainer, BYZANTINE[-1], parts=parts).parts


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize("kind", ["alie", "stealth"])
def test_omniscient_attackers_cope_without_honest_workers(kind, workers):
    attack = stage_attack(Attack(kind=kind, workers=workers))
    assert isinstance(answer(make_trainer(), 0, attack, workers), Update)


def test_byzantine_sites_follow_the_seed():
    draws = {byzantine_sites(Attack(kind="scale", workers=4), 20, seed) for seed in range(5)}
    assert [len(draw) for draw in draws] == [4] * 5
    assert byzantine_sites(None, 20, 0) == frozenset()


@pytest.mark.parametrize(("kind", "factor"), [("sign-flip", -4), ("scale", 10), ("on-off", -4)])
def test_multiples_of_the_own_update(kind, factor):
    np.testing.assert_array_equal(sent(staged(kind)), factor * sent(Trainer.train))


def test_on_off_starts_honest():
    np.testing.assert_array_equal(sent(staged("on-off"), round_number=5), sent(Trainer.train, round_number=5))


def test_ipm_and_alie_use_the_very_updates_that_honest_workers_send(honest):
    updates = honest.mean(1)
    np.testing.assert_allclose(sent(staged("ipm"))[1], -2 * updates.mean(0), atol=1e-6)
    np.testing.assert_allclose(sent(staged("alie"))[0], updates.mean(0) - 1.5 * updates.std(0, ddof=1), atol=1e-6)


def test_a_disguise_has_as_much_noise_as_an_honest_worker(honest):
    first, second = sent(staged("ipm", disguise=True))
    assert np.sum((first - second) ** 2) == pytest.approx(np.sum((honest[:, 0] - honest[:, 1]) ** 2, 1).mean(), 0.1)


def test_mirror_hides_a_flipped_update_behind_a_negative_published_score(honest):
    halves = sent(staged("mirror"))
    np.testing.assert_allclose(halves.mean(0), -4 * sent(Trainer.train).mean(0), atol=1e-5)
    first, second = halves - honest.mean((0, 1))
    assert first @ second < 0


def test_label_flip_takes_the_classes_from_the_model_and_not_from_the_site():
    flipped = make_trainer(lambda site: (samples(site)[0], 4 - samples(site)[1]))
    np.testing.assert_array_equal(sent(staged("label-flip")), sent(Trainer.train, trainer=flipped))


def test_the_trigger_leaves_its_input_alone():
    inputs = torch.rand(3, 1, 10, 10)
    stamped = with_trigger(inputs)
    assert (stamped[:, 0, 0, :2] == inputs.max()).all()
    assert (stamped != inputs).sum() in (5, 6)


def test_one_tensor_moves_only_the_smallest_tensor_and_the_buffers(honest):
    moved = sent(staged("one-tensor")) - sent(staged("one-tensor", strength=0.5))
    assert list(np.flatnonzero(moved[0])) == list(range(moved.shape[1] - 5, moved.shape[1]))
    assert next(iter(deltas(staged("one-tensor")))).buffers.min() > 900


@pytest.mark.parametrize(("strength", "inside"), [(1, True), (1.5, False)])
def test_stealth_goes_to_the_edge(strength, inside):
    trainer, attack, rows = make_trainer(), staged("stealth", strength=strength), []
    for index in BYZANTINE + HONEST:
        job = job_of(index)
        update = answer(trainer, index, attack if index in BYZANTINE else Trainer.train)
        rows.append(
            [trainer.codec.uplink.decode(payload, job.upload_key(part)) for part, payload in enumerate(update.parts)]
        )
    evidence = examine(Halves.of(np.array(rows)), list(map(str, BYZANTINE + HONEST)), Detection(), History([]))
    assert (evidence.strict.highest[:3].max() <= evidence.pool.max()) == inside


def test_an_attack_that_does_not_fit_the_task_says_so():
    tokens = make_trainer(
        lambda site: (torch.zeros(20, 1, dtype=torch.long), torch.zeros(20, dtype=torch.long)),
        lambda: nn.Sequential(nn.Embedding(3, 3), nn.Flatten()),
    )
    with pytest.raises(TaskError, match="floating-point inputs"):
        sent(staged("shifted-inputs"), trainer=tokens)
    unlabelled = make_trainer(lambda site: samples(site)[:1], loss=lambda model, batch: model(batch[0]).sum())
    with pytest.raises(TaskError, match="inputs, labels"):
        sent(staged("label-flip"), trainer=unlabelled)


@pytest.mark.parametrize(
    "options",
    [{"kind": "scale", "disguise": True}, {"kind": "label-flip", "strength": 2}, {"kind": "free-rider", "strength": 2}],
)
def test_an_option_that_would_do_nothing_is_refused(options):
    with pytest.raises(ValidationError):
        Attack(**options)


def test_framing_sends_the_very_halves_of_an_honest_site(honest):
    np.testing.assert_array_equal(sent(staged("framing")), honest[0])


def test_padding_flips_the_update_and_parts_its_halves_four_times_as_far():
    padded, own = sent(staged("padding")), sent(Trainer.train)
    np.testing.assert_allclose(padded.mean(0), -own.mean(0), atol=1e-6)
    np.testing.assert_allclose(padded[0] - padded[1], -4 * (own[0] - own[1]), atol=1e-5)


def test_a_diligent_backdoor_trains_for_longer():
    plain = sent(staged("backdoor"))
    np.testing.assert_array_equal(sent(staged("diligent-backdoor", strength=1)), plain)
    assert np.linalg.norm(sent(staged("diligent-backdoor"))) > 2 * np.linalg.norm(plain)
