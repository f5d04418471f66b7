"""From a round's valid uploads to one step, and from the sites' own metrics to the run's."""

from collections.abc import Iterable
from itertools import compress
from statistics import median_low

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import Share
from fedsieve_common.config.schema import Config
from fedsieve_common.messages import Step
from fedsieve_common.model.buffers import median_change
from fedsieve_common.model.replica import Replica
from fedsieve_server.detection.interface import Cohort, Reference, Screening
from fedsieve_server.rounds.collector import Harvest
from fedsieve_server.rounds.validation import Upload


def as_cohort(harvest: Harvest, config: Config, reference: Reference | None) -> Cohort:
    return Cohort(
        updates=harvest.updates,
        weights=np.array([config.weights.get(name, 1.0) for name in harvest.uploads]),
        trusted=np.array([name in config.detection.trusted for name in harvest.uploads]),
        names=list(harvest.uploads),
        reference=reference,
    )


def make_step(replica: Replica, harvest: Harvest, screening: Screening) -> Step:
    job, uploads = harvest.job, harvest.uploads.values()
    accepted = [verdict.outcome != "flagged" for verdict in screening.verdicts]
    shares = None
    if screening.coefficients is not None:
        shares = [
            Share(payload, upload.job.upload_key(part), float(coefficient) / job.parts)
            for upload, coefficient in zip(uploads, screening.coefficients, strict=True)
            for part, payload in enumerate(upload.update.parts)
            if coefficient
        ]
    changes = [upload.buffers for upload in compress(uploads, accepted)]
    has_buffers = changes and any(upload.update.buffers for upload in uploads)
    updates = counted_updates(harvest.updates, screening)
    return Step(
        round=job.round,
        seed=job.key.seed,
        payload=replica.codec.encode_step(screening.aggregate, shares, job.key, screening.remainder),
        buffers=replica.buffer_codec.encode(median_change(changes)) if has_buffers else b"",
        next_plan=replica.codec.next_plan(updates, job.key, replica.optimizer.gain(job.round)),
    )


def counted_updates(updates: Floats, screening: Screening) -> list[Floats]:
    """The updates that may steer the compression rate, each scaled by how much of it counted."""
    return [
        update if verdict.weight == 1 else np.float32(verdict.weight) * update
        for update, verdict in zip(updates, screening.verdicts, strict=True)
        if verdict.outcome != "flagged"
    ]


def median_metrics(uploads: Iterable[Upload]) -> dict[str, float]:
    """A median of each metric that most sites report, so a minority can neither invent one nor drag it far."""
    reports = [upload.update.metrics for upload in uploads]
    names = sorted({name for report in reports for name in report})
    columns = {name: [report[name] for report in reports if name in report] for name in names}
    return {name: median_low(values) for name, values in columns.items() if 2 * len(values) > len(reports)}
