"""Attackers who know the honest updates, and all send much the same."""

from collections.abc import Iterator
from dataclasses import replace

from fedsieve.attacks.turn import Turn, random_vector, split_apart
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed


def ipm(turn: Turn) -> Iterator[Delta]:
    """Inner product manipulation: −`strength` times the honest mean."""
    return turn.forge(-turn.strength * turn.survey().mean.weights)


def alie(turn: Turn) -> Iterator[Delta]:
    """A little is enough: each coordinate lies `strength` standard deviations below the honest mean."""
    survey = turn.survey()
    return turn.forge(survey.mean.weights - turn.strength * survey.deviation)


def random_gradient(turn: Turn) -> Iterator[Delta]:
    """The honest mean, shifted `strength` honest distances in one fixed random direction, with a trace of noise."""
    survey = turn.survey()
    shift = random_vector(derive_seed(turn.plot.seed, "shift"), len(survey.deviation), turn.strength * survey.spread)
    return turn.forge(survey.mean.weights + shift, noise=0.05 * survey.noise)


def pad(turn: Turn) -> Iterator[Delta]:
    """A disguised `alie` whose halves lie far apart, to pad the null and lift the threshold."""
    parts = alie(replace(turn, disguise=True))
    # Apart by 1.5 times a half's noise, their draws are about thrice the honest ones.
    return split_apart(parts, turn.own_noise(1.5 * turn.survey().noise, part=2)) if turn.job.parts > 1 else parts


def framing(turn: Turn) -> Iterator[Delta]:
    """Copies the first honest site's update, so that it looks like one of the colluders."""
    ((victim, job),) = turn.plot.jobs(turn.plot.honest[:1], turn.site, turn.job)
    return turn.trainer.train(victim, job)
