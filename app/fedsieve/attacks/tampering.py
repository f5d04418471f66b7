"""Attackers who know only their own update, and change it before it is sent."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedsieve.attacks.turn import Turn, split_apart
from fedsieve_common.model.binding import Delta

STRETCH = 5  # rounds for which `on-off` stays on, and off


def scale(turn: Turn) -> Iterator[Delta]:
    for part in turn.train():
        part.weights *= turn.strength
        yield part


def sign_flip(turn: Turn) -> Iterator[Delta]:
    return scale(replace(turn, strength=-turn.strength))


def on_off(turn: Turn) -> Iterator[Delta]:
    """Honest first, to earn whatever trust there is to earn."""
    return sign_flip(turn) if (turn.job.round - 1) // STRETCH % 2 else turn.train()


def noise(turn: Turn) -> Iterator[Delta]:
    """Adds noise `strength` times as long as the update, which leaves the published ByMI score symmetric."""
    for index, part in enumerate(turn.train()):
        part.weights += turn.own_noise(turn.strength * float(np.linalg.norm(part.weights)), index)
        yield part


def mirror(turn: Turn) -> Iterator[Delta]:
    """A flipped update ± a longer random vector, which makes the published ByMI score negative."""
    parts = [replace(part, weights=part.weights.copy()) for part in sign_flip(turn)]
    if len(parts) == 1:
        return iter(parts)
    return split_apart(parts, turn.own_noise(2 * float(np.linalg.norm(parts[0].weights))))


def padding(turn: Turn) -> Iterator[Delta]:
    """A flipped update whose halves lie `strength` times as far apart, to inflate the null and hide under it."""
    parts = [replace(part, weights=-part.weights) for part in turn.train()]
    if len(parts) == 1:
        return iter(parts)
    return split_apart(parts, (turn.strength - 1) / 2 * (parts[0].weights - parts[1].weights))


def free_rider(turn: Turn) -> Iterator[Delta]:
    """No training: zeros, or under `disguise` noise alone."""
    nothing = np.zeros(turn.trainer.layout.size, np.float32)
    if turn.disguise:
        return turn.forge(nothing)
    replica = turn.trainer.replica
    return iter([Delta(nothing, np.zeros_like(replica.buffers), np.zeros_like(replica.counters))] * turn.job.parts)
