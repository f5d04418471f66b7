"""Attackers who rehearse each round against the default detector, and go as far as it lets them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fedsieve.attacks.turn import Turn, random_vector
from fedsieve_common.arrays import Floats
from fedsieve_common.config.detection import Detection
from fedsieve_common.messages import Job
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed
from fedsieve_server.detection.base import FEWEST_WORKERS
from fedsieve_server.detection.constants import APART
from fedsieve_server.detection.examination import examine
from fedsieve_server.detection.memos import Past

_HALVINGS = 6
_BUFFER_POISON = 1e3


def stealth(turn: Turn) -> Iterator[Delta]:
    """Pulls against the honest mean."""
    mean = turn.survey().mean.weights
    return _just_inside(turn, mean / -(float(np.linalg.norm(mean)) or 1.0))


def one_tensor(turn: Turn) -> Iterator[Delta]:
    """Spends the whole allowance on the smallest tensor, always the same way, and poisons every buffer."""
    sizes = [math.prod(shape) for shape in turn.trainer.layout.shapes]
    smallest = int(np.argmin(sizes))
    start, size = sum(sizes[:smallest]), sizes[smallest]
    direction = np.zeros(turn.trainer.layout.size, np.float32)
    direction[start : start + size] = random_vector(derive_seed(turn.plot.seed, "tensor"), size, 1)
    for part in _just_inside(turn, direction):
        yield replace(part, buffers=part.buffers + _BUFFER_POISON)


def _just_inside(turn: Turn, direction: Floats) -> Iterator[Delta]:
    turn = replace(turn, disguise=True)
    reach = turn.plot.once(turn.job, "reach", lambda: _rehearse(turn, direction))
    return turn.forge(turn.survey().mean.weights + turn.strength * reach * direction)


def _rehearse(turn: Turn, direction: Floats) -> float:
    """The longest step along `direction` at which no attacker scores above the round's highest null score.

    That score stands in for the threshold, which depends on rounds that an attacker's process may have missed.
    """
    plot, survey = turn.plot, turn.survey()
    low, high = 0.0, APART * survey.spread
    if len(plot.honest) + len(plot.byzantine) < FEWEST_WORKERS:
        return high
    halved = replace(turn.job, parts=2)
    honest = [
        _as_screened(turn, job, turn.trainer.train(site, job))
        for site, job in plot.jobs(plot.honest, turn.site, halved)
    ]
    # The codec is linear but for its noise, so the disguises are drawn once and only the step varies.
    accomplices = plot.byzantine[: math.ceil(len(plot.byzantine) * len(plot.honest) / _honest_count(turn))]
    disguised = [
        (job, [survey.mean.weights + replace(turn, job=job).own_noise(survey.noise, part) for part in range(2)])
        for _, job in plot.jobs(accomplices, turn.site, halved)
    ]
    for _ in range(_HALVINGS):
        reach = (low + high) / 2
        step = reach * direction
        forged = [
            _as_screened(turn, job, (replace(survey.mean, weights=half + step) for half in halves))
            for job, halves in disguised
        ]
        updates = np.array(forged + honest)
        evidence = examine(updates, list(map(str, range(len(updates)))), Detection(), Past([]))
        unseen = evidence.strict.highest[: len(forged)].max() <= evidence.pool.max()
        low, high = (reach, high) if unseen else (low, reach)
    return low


def _honest_count(turn: Turn) -> int:
    return max(turn.site.count - len(turn.plot.byzantine), len(turn.plot.honest))


def _as_screened(turn: Turn, job: Job, parts: Iterable[Delta]) -> list[Floats]:
    codec = turn.trainer.codec
    keys = map(job.upload_key, range(job.parts))
    return [codec.decode(codec.encode(part.weights, key), key) for part, key in zip(parts, keys, strict=True)]
