"""Synthetic cohorts for the detection rules."""

import numpy as np

from fedsieve_common.config.schema import Detection
from fedsieve_server.detection.interface import Cohort, make_rule

SIZE = 200
# Each is as long as an update's noise.
SHIFT, OTHER_SHIFT = np.random.default_rng(99).standard_normal((2, SIZE)).astype(np.float32) * 0.5**0.5


def honest_halves(generator, workers, size=200, bias=0.0):
    """Unit noise in each half, around a common update plus a site's own bias of this deviation."""
    sites = 0.3 * generator.standard_normal(size) + bias * generator.standard_normal((workers, 1, size))
    return (sites + generator.standard_normal((workers, 2, size))).astype(np.float32)


def cohort_of(updates, weights=None, trusted=(), reference=None):
    rows = np.arange(len(updates))
    weights = np.ones(len(rows)) if weights is None else weights
    return Cohort(np.array(updates, np.float32), weights, np.isin(rows, trusted), list(map(str, rows)), reference)


def flagged_rows(screening):
    return [row for row, verdict in enumerate(screening.verdicts) if verdict.outcome == "flagged"]


def play(workers, alter=None, *, rounds=20, bias=0.0, seed=0, trusted=(), reference=None, **settings):
    """The default rule's screenings. `alter` changes a round's updates, and `reference` makes its trusted samples."""
    generator, rule, screenings = np.random.default_rng(seed), make_rule(Detection(**settings)), []
    biases = bias * generator.standard_normal((workers, 1, SIZE))
    for _ in range(rounds):
        updates = (honest_halves(generator, workers, SIZE) + biases).astype(np.float32)
        honest_mean = updates.mean((0, 1))
        if alter:
            alter(updates, generator)
        cohort = cohort_of(updates, trusted=trusted, reference=reference and reference(honest_mean))
        screenings.append(rule.screen(cohort, [past.memo for past in screenings[-rule.memory :]]))
    return screenings


def shift(count, length):
    def alter(updates, _generator):
        updates[:count] += length * SHIFT

    return alter


def share_flagging(screenings, rows=None):
    """Of the rounds that flag all of `rows`, or anyone at all."""
    flags = [set(flagged_rows(screening)) for screening in screenings]
    return np.mean([flagged >= set(rows) if rows else bool(flagged) for flagged in flags])


def false_discovery_rate(screenings, attackers):
    flags = [flagged_rows(screening) for screening in screenings]
    return np.mean([sum(row not in attackers for row in rows) / max(1, len(rows)) for rows in flags])
