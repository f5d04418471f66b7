"""What a package needs in order to add a codec, a detector or an attack. See docs/extending.md."""

from fedsieve.attacks.context import AttackContext, HonestUpdates, attack
from fedsieve_common.codecs.dense import DenseDownlink, DenseUplink
from fedsieve_common.codecs.interface import (
    Aggregate,
    Codec,
    Distortion,
    Downlink,
    FixedRate,
    Rate,
    RoundKey,
    Uplink,
    UploadKey,
    model_size,
)
from fedsieve_common.codecs.transforms import Space
from fedsieve_common.errors import PayloadError
from fedsieve_common.model.binding import Delta
from fedsieve_server.detection.interface import AggregationRule, Cohort, Screening, Verdict

__all__ = [
    "Aggregate",
    "AggregationRule",
    "AttackContext",
    "Codec",
    "Cohort",
    "Delta",
    "DenseDownlink",
    "DenseUplink",
    "Distortion",
    "Downlink",
    "FixedRate",
    "HonestUpdates",
    "PayloadError",
    "Rate",
    "RoundKey",
    "Screening",
    "Space",
    "Uplink",
    "UploadKey",
    "Verdict",
    "attack",
    "model_size",
]
