"""Adaptive attacks: they try each round against the default detector, and go as far as it lets them."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedsieve.attacks.context import AttackContext, attack, random_vector
from fedsieve_common.arrays import Floats
from fedsieve_common.config.schema import Detection
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed
from fedsieve_server.detection.constants import APART
from fedsieve_server.detection.evidence import examine
from fedsieve_server.detection.geometry import Halves
from fedsieve_server.detection.history import History
from fedsieve_server.detection.interface import FEWEST_WORKERS

_HALVINGS = 6
_BUFFER_POISON = 1e3


@attack(strength=1.0)
def stealth(context: AttackContext) -> Iterable[Delta]:
    """Pulls against the honest mean."""
    mean = context.honest_updates().mean.weights
    return _under_threshold(context, mean / -(float(np.linalg.norm(mean)) or 1.0))


@attack(strength=1.0)
def one_tensor(context: AttackContext) -> Iterable[Delta]:
    """Spends the whole allowance on the smallest tensor, always the same way, and poisons every buffer."""
    sizes = [math.prod(shape) for shape in context.trainer.layout.shapes]
    smallest = int(np.argmin(sizes))
    start, size = sum(sizes[:smallest]), sizes[smallest]
    direction = np.zeros(context.trainer.layout.size, np.float32)
    direction[start : start + size] = random_vector(derive_seed(context.coalition.seed, "tensor"), size, 1)
    for part in _under_threshold(context, direction):
        yield replace(part, buffers=part.buffers + _BUFFER_POISON)


def _under_threshold(context: AttackContext, direction: Floats) -> Iterable[Delta]:
    context = replace(context, disguise=True)
    reach = context.coalition.once(context.job, "reach", lambda: _longest_unseen_step(context, direction))
    return context.forge(context.honest_updates().mean.weights + context.strength * reach * direction)


def _longest_unseen_step(context: AttackContext, direction: Floats) -> float:
    """The longest step along `direction` at which no attacker scores above the round's highest null score.

    That score stands in for the threshold, which depends on rounds that an attacker's process may have missed.
    """
    coalition, honest = context.coalition, context.honest_updates()
    low, high = 0.0, APART * honest.spread
    if len(coalition.honest) + len(coalition.byzantine) < FEWEST_WORKERS:
        return high
    halved = replace(context, job=replace(context.job, parts=2))
    screened = [_as_screened(site, site.train()) for site in map(halved.at_site, coalition.honest)]
    # The codec is linear but for its noise, so the disguises are drawn once and only the step varies.
    count = math.ceil(len(coalition.byzantine) * len(coalition.honest) / _honest_count(context))
    disguised = [
        (site, [honest.mean.weights + site.own_noise(honest.noise, part) for part in range(2)])
        for site in map(halved.at_site, coalition.byzantine[:count])
    ]
    for _ in range(_HALVINGS):
        reach = (low + high) / 2
        step = reach * direction
        forged = [
            _as_screened(site, (replace(honest.mean, weights=half + step) for half in halves))
            for site, halves in disguised
        ]
        updates = np.array(forged + screened)
        evidence = examine(Halves.of(updates), list(map(str, range(len(updates)))), Detection(), History([]))
        unseen = evidence.strict.highest[: len(forged)].max() <= evidence.pool.max()
        low, high = (reach, high) if unseen else (low, reach)
    return low


def _honest_count(context: AttackContext) -> int:
    return max(context.state.site.count - len(context.coalition.byzantine), len(context.coalition.honest))


def _as_screened(context: AttackContext, parts: Iterable[Delta]) -> list[Floats]:
    uplink, keys = context.trainer.codec.uplink, map(context.job.upload_key, range(context.job.parts))
    return [uplink.decode(uplink.encode(part.weights, key), key) for part, key in zip(parts, keys, strict=True)]
