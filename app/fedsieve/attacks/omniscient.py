"""Omniscient attacks: the attackers know the honest updates, and all send much the same."""

from collections.abc import Iterable
from dataclasses import replace

from fedsieve.attacks.context import AttackContext, attack, random_vector, split_apart
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed


@attack(strength=2.0, disguisable=True)
def ipm(context: AttackContext) -> Iterable[Delta]:
    """Inner product manipulation: −`strength` times the honest mean."""
    return context.forge(-context.strength * context.honest_updates().mean.weights)


@attack(strength=1.5, disguisable=True)
def alie(context: AttackContext) -> Iterable[Delta]:
    """A little is enough: each coordinate lies `strength` standard deviations below the honest mean."""
    honest = context.honest_updates()
    return context.forge(honest.mean.weights - context.strength * honest.deviation)


@attack(strength=1.1, disguisable=True)
def random_gradient(context: AttackContext) -> Iterable[Delta]:
    """The honest mean, shifted `strength` honest distances in one fixed random direction, with a trace of noise."""
    honest = context.honest_updates()
    shift = random_vector(
        derive_seed(context.coalition.seed, "shift"), len(honest.deviation), context.strength * honest.spread
    )
    return context.forge(honest.mean.weights + shift, noise=0.05 * honest.noise)


@attack(strength=1.5)
def pad(context: AttackContext) -> Iterable[Delta]:
    """A disguised `alie` whose halves lie far apart, to pad the null and lift the threshold."""
    parts = alie.run(replace(context, disguise=True))
    # Apart by 1.5 times a half's noise, their draws are about thrice the honest ones.
    return (
        split_apart(parts, context.own_noise(1.5 * context.honest_updates().noise, part=2))
        if context.job.parts > 1
        else parts
    )


@attack()
def framing(context: AttackContext) -> Iterable[Delta]:
    """Copies the first honest site's update, so that it looks like one of the colluders."""
    return context.at_site(context.coalition.honest[0]).train()
