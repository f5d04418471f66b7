"""Synthetic cohorts for the detection rules."""

import numpy as np

from fedsieve_server.detection.interface import Cohort


def honest_halves(generator, workers, size=200, bias=0.0):
    """Unit noise in each half, around a common update plus a site's own bias of this deviation."""
    sites = 0.3 * generator.standard_normal(size) + bias * generator.standard_normal((workers, 1, size))
    return (sites + generator.standard_normal((workers, 2, size))).astype(np.float32)


def cohort_of(updates, weights=None, trusted=()):
    rows = np.arange(len(updates))
    weights = np.ones(len(rows)) if weights is None else weights
    return Cohort(np.array(updates, np.float32), weights, np.isin(rows, trusted))


def flagged_rows(screening):
    return [row for row, verdict in enumerate(screening.verdicts) if verdict.outcome == "flagged"]
