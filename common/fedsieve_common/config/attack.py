"""The `[attack]` table, read by `run` and `simulate` alone."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedsieve_common.config.section import Section

Kind = Literal[
    "label-flip",
    "shifted-inputs",
    "backdoor",
    "diligent-backdoor",
    "sign-flip",
    "scale",
    "noise",
    "mirror",
    "on-off",
    "free-rider",
    "ipm",
    "alie",
    "random-gradient",
    "pad",
    "padding",
    "framing",
    "stealth",
    "one-tensor",
]

DISGUISABLE = ("ipm", "alie", "random-gradient", "free-rider")


class Attack(Section):
    kind: Kind
    workers: int = Field(default=1, ge=0)
    strength: float | None = Field(default=None, gt=0, le=1e9)
    disguise: bool = False

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.disguise and self.kind not in DISGUISABLE:
            raise ValueError(f"disguise applies only to {', '.join(DISGUISABLE)}; remove it")
        if self.strength is not None and self.kind in ("free-rider", "framing"):
            raise ValueError(f"{self.kind} has no strength; remove it")
        if self.kind == "label-flip" and (self.strength or 1) > 1:
            raise ValueError("the strength of label-flip is the share of labels flipped; lower it to 1 or less")
        return self
