"""The aggregate of a cohort too large to hold, which screening saw only a projection of. Payloads are decoded again."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import IO

import numpy as np

from fedsieve_common.codecs.interface import Uplink
from fedsieve_server.detection.interface import Cohort, Screening
from fedsieve_server.rounds.collection import RoundUploads, weighted_uploads


def widened(screening: Screening, uploads: RoundUploads, uplink: Uplink) -> Screening:
    """With its aggregate summed in the uplink's coordinates, one payload at a time."""
    step, remainder = np.zeros(uploads.width, np.float32), None
    if (rest := screening.aggregate if screening.coefficients is None else screening.remainder) is not None:
        uploads.narrowing.add_expansion(rest, step, 1.0)
        remainder = step.copy()
    for each in () if screening.coefficients is None else weighted_uploads(uploads, screening.coefficients):
        step += np.float32(each.coefficient) * uplink.decode(each.payload, each.key)
    return replace(screening, aggregate=step, remainder=remainder)


def screened_by_columns(
    screen: Callable[[Cohort], Screening], cohort: Cohort, uploads: RoundUploads, uplink: Uplink, scratch: IO[bytes]
) -> Screening:
    """For a rule that goes by coordinate: it gets a block of coordinates at a time, in place of the projection.

    The decoded updates wait in `scratch`, which is closed afterwards.
    """
    screenings = []
    with scratch:
        for each in weighted_uploads(uploads, np.ones(len(cohort.names))):
            scratch.write(uplink.decode(each.payload, each.key).data)
        for start in range(0, uploads.width, cohort.updates.shape[2]):
            block = cohort.updates[:, :, : uploads.width - start]
            for place, row in enumerate(chain.from_iterable(block)):
                scratch.seek((place * uploads.width + start) * block.itemsize)
                row[:] = np.frombuffer(scratch.read(row.nbytes), np.float32)
            screenings.append(screen(replace(cohort, updates=block)))
    return replace(screenings[0], aggregate=np.concatenate([each.aggregate for each in screenings]))
