"""Attacks by the names that the tables use, and runs in which a rule steers the training against them."""

from collections.abc import Sequence

import numpy as np

from benchmarks.detection.federation import Federation, Screener
from fedsieve.attacks.staging import byzantine_sites, stage_attack
from fedsieve_common.arrays import Bools, Floats
from fedsieve_common.config.schema import Attack
from fedsieve_server.detection.interface import Screening


class Staging:
    """`name` is a kind, then optionally "disguised" or a strength, as in "ipm disguised" or "stealth 0.6"."""

    def __init__(self, federation: Federation, name: str, count: int) -> None:
        kind, _, option = name.partition(" ")
        options = {"disguise": True} if option == "disguised" else {"strength": option or None}
        attack = Attack.model_validate({"kind": kind if count else "scale", "workers": count, **options})
        workers, seed = federation.config.workers, federation.config.seed
        self.byzantine = byzantine_sites(attack, workers, seed)
        self._attack = stage_attack(attack)
        self._federation = federation

    def upload(self, index: int, parts: int) -> Floats:
        if index in self.byzantine:
            return self._federation.upload(index, parts, self._attack)
        return self._federation.upload(index, parts)

    def replace_in(self, honest: Floats) -> Floats:
        """A copy of a round's honest updates, with the attackers' in their place."""
        updates = honest.copy()
        for index in self.byzantine:
            updates[index] = self.upload(index, parts=honest.shape[1])
        return updates


def steer(
    federation: Federation, staging: Staging, screener: Screener, honest_only: bool = False, parts: int | None = None
) -> list[Screening]:
    """Plays every round in closed loop."""
    config, screenings = federation.config, []
    present = [index for index in range(config.workers) if not (honest_only and index in staging.byzantine)]
    for _ in range(config.rounds):
        own_parts = parts or screener.parts(len(present))
        updates = np.array([staging.upload(index, own_parts) for index in present])
        screenings.append(screener.screen(updates, federation.reference()))
        federation.advance(updates, screenings[-1])
    return screenings


def flags(screenings: Sequence[Screening]) -> Bools:
    """Rounds × workers."""
    return np.array([[verdict.outcome == "flagged" for verdict in screening.verdicts] for screening in screenings])
