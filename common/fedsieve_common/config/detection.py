"""The `[detection]` table."""

from typing import Literal

from pydantic import Field, field_validator

from fedsieve_common.config.section import Section

Method = Literal[
    "bymi-pooled",
    "bymi-geom",
    "bymi-filter",
    "bymi-filter+",
    "rmdp-bh",
    "krum",
    "multi-krum",
    "faba",
    "median",
    "trimmed-mean",
    "geometric-median",
    "none",
]

FEWEST_SAMPLES = 32  # that a hearing can use


class Detection(Section):
    method: Method = "bymi-pooled"
    fdr: float = Field(default=0.1, ge=0.001, lt=1)
    tolerance: float = Field(default=1.0, ge=0, le=1e9)
    trusted: tuple[str, ...] = ()
    reference_samples: int = Field(default=256, ge=0, le=1_000_000)  # the most that a hearing uses
    assumed_share: float = Field(default=0.2, gt=0, lt=0.5)  # of Byzantine workers; the default method needs none

    @field_validator("reference_samples")
    @classmethod
    def _enough_or_none(cls, count: int) -> int:
        if 0 < count < FEWEST_SAMPLES:
            raise ValueError(f"a hearing needs {FEWEST_SAMPLES} samples; raise it, or set 0 for no hearings")
        return count
