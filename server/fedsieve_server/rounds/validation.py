"""From a worker's bytes to numbers that are safe to compute with."""

import math
from dataclasses import dataclass

from fedsieve_common.arrays import Floats
from fedsieve_common.errors import PayloadError
from fedsieve_common.messages import Job, Update
from fedsieve_common.model.buffers import BufferChange
from fedsieve_common.model.objective import MAX_METRIC_NAME, MAX_METRICS
from fedsieve_common.model.replica import Replica


@dataclass(frozen=True)
class Upload:
    site: int
    job: Job
    update: Update
    buffers: BufferChange


def size_limit(replica: Replica, job: Job) -> int:
    return (
        sum(replica.codec.upload_limit(job.upload_key(part)) for part in range(job.parts)) + replica.buffer_codec.limit
    )


def validate(replica: Replica, site: int, job: Job, update: Update) -> tuple[Upload, list[Floats]]:
    """With its decoded parts. Raises `PayloadError`."""
    if len(update.parts) != job.parts:
        raise PayloadError(f"it has {len(update.parts)} parts, not {job.parts}")
    if len(update.metrics) > MAX_METRICS:
        raise PayloadError(f"it has over {MAX_METRICS} metrics")
    for name, value in update.metrics.items():
        if len(name) > MAX_METRIC_NAME or not name.isprintable() or not math.isfinite(value):
            raise PayloadError("a metric is not finite, or its name is not a short line of text")
    parts = [replica.codec.decode(payload, job.upload_key(part)) for part, payload in enumerate(update.parts)]
    return Upload(site, job, update, replica.buffer_codec.decode(update.buffers)), parts
