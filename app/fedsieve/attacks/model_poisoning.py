"""Model poisoning: the attackers know only their own update, and change it before it is sent."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedsieve.attacks.context import AttackContext, attack, split_apart
from fedsieve_common.model.binding import Delta

STRETCH = 5  # rounds for which `on-off` stays on, and off


@attack(strength=10.0)
def scale(context: AttackContext) -> Iterable[Delta]:
    for part in context.train():
        part.weights *= context.strength
        yield part


@attack(strength=4.0)
def sign_flip(context: AttackContext) -> Iterable[Delta]:
    return scale.run(replace(context, strength=-context.strength))


@attack(strength=4.0)
def on_off(context: AttackContext) -> Iterable[Delta]:
    """Alternates between honest rounds and `sign_flip`, honest first, to earn whatever trust there is."""
    return sign_flip.run(context) if (context.job.round - 1) // STRETCH % 2 else context.train()


@attack(strength=5.0)
def noise(context: AttackContext) -> Iterable[Delta]:
    """Adds noise `strength` times as long as the update, which leaves the published ByMI score symmetric."""
    for index, part in enumerate(context.train()):
        part.weights += context.own_noise(context.strength * float(np.linalg.norm(part.weights)), index)
        yield part


@attack(strength=4.0)
def mirror(context: AttackContext) -> Iterable[Delta]:
    """A flipped update ± a longer random vector, which makes the published ByMI score negative."""
    parts = [replace(part, weights=part.weights.copy()) for part in sign_flip.run(context)]
    if len(parts) == 1:
        return iter(parts)
    return split_apart(parts, context.own_noise(2 * float(np.linalg.norm(parts[0].weights))))


@attack(strength=4.0)
def padding(context: AttackContext) -> Iterable[Delta]:
    """A flipped update whose halves lie `strength` times as far apart, to inflate the null and hide under it."""
    parts = [replace(part, weights=-part.weights) for part in context.train()]
    if len(parts) == 1:
        return iter(parts)
    return split_apart(parts, (context.strength - 1) / 2 * (parts[0].weights - parts[1].weights))


@attack(disguisable=True)
def free_rider(context: AttackContext) -> Iterable[Delta]:
    """No training: zeros, or under `disguise` noise alone."""
    nothing = np.zeros(context.trainer.layout.size, np.float32)
    if context.disguise:
        return context.forge(nothing)
    replica = context.trainer.replica
    return iter([Delta(nothing, np.zeros_like(replica.buffers), np.zeros_like(replica.counters))] * context.job.parts)
