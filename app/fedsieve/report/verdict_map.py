"""The map of verdicts, workers × rounds. Past a budget of cells, a column covers several rounds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsieve.report.spans import Spans
from fedsieve_server.store.history import RoundRecord

MOST_CELLS = 500_000
MOST_SCORES = 65_536
MOST_COLUMNS = 2048
LEAST_COLUMNS = 8

# Each counts a worker's rounds, except `heat`, which adds up how far its scores stood out, from 0 to 1 a round.
PLANES = ("kept", "differs", "clipped", "flagged", "refused", "missing", "heat")
_PLANE = {name: index for index, name in enumerate(PLANES)}
_HOTTEST_RATIO = 64  # of a score to the round's median
_HEAT_STEPS = 15


@dataclass(frozen=True)
class Column:
    """One or more rounds of the map, with the exact scores of the last."""

    planes: NDArray[np.float32]  # PLANES × the workers known by then
    last: dict[str, Any]

    def merged(self, later: Column) -> Column:
        planes = later.planes.copy()
        planes[:, : self.planes.shape[1]] += self.planes
        return Column(planes, later.last)


class VerdictMap:
    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self._columns: Spans[Column] = Spans()
        self._largest_cohort = 1
        self._rounds_before = 0

    def row(self, name: str) -> int:
        return self.rows.setdefault(name, len(self.rows))

    def add(self, record: RoundRecord) -> None:
        verdicts = record["verdicts"].values()
        judged = [self.row(name) for name in record["verdicts"]]
        refused = [(self.row(each["worker"]), f"{each['kind']}: {each['reason']}") for each in record["refused"]]
        missing = [self.row(name) for name in record["missing"]]
        last: dict[str, Any] = {
            "round": record["round"],
            "note": record["note"],
            "rows": judged,
            "refused": refused,
            "missing": missing,
            "outcome": [_PLANE[verdict["outcome"]] for verdict in verdicts],
            "score": [verdict["score"] for verdict in verdicts],
            "deviation": [verdict["deviation"] for verdict in verdicts],
            "threshold": next((each["threshold"] for each in verdicts if each["threshold"] is not None), None),
            "reason": [verdict["reason"] for verdict in verdicts],
        }
        planes = np.zeros((len(PLANES), len(self.rows)), np.float32)
        planes[last["outcome"], judged] = 1
        planes[_PLANE["heat"], judged] = _heat(last["score"])
        planes[_PLANE["refused"], [row for row, _ in refused]] = 1
        planes[_PLANE["missing"], missing] = 1
        self._largest_cohort = max(self._largest_cohort, len(judged) + len(refused) + len(missing))
        most = min(MOST_COLUMNS, MOST_SCORES // self._largest_cohort, MOST_CELLS // max(1, len(self.rows)))
        self._rounds_before = record["round"] - 1 - self._columns.rounds
        self._columns.add(Column(planes, last), max(LEAST_COLUMNS, most))

    def export(self) -> dict[str, Any]:
        """The map for the page. Each plane is a flat list, by worker; heat is a mean over the rounds with a verdict."""
        columns = self._columns.items
        planes = np.zeros((len(PLANES), len(self.rows), len(columns)), np.float32)
        for index, column in enumerate(columns):
            planes[:, : column.planes.shape[1], index] = column.planes
        planes[_PLANE["heat"]] *= _HEAT_STEPS / np.maximum(1, planes[: _PLANE["refused"]].sum(axis=0))
        return {
            "before": self._rounds_before,
            "ends": self._columns.ends,
            "planes": dict(zip(PLANES, (plane.ravel().tolist() for plane in planes.round().astype(int)), strict=True)),
            "heatSteps": _HEAT_STEPS,
            "hottestRatio": _HOTTEST_RATIO,
            "exact": [column.last for column in columns],
        }


def _heat(scores: list[float | None]) -> NDArray[np.float64]:
    """Each score's shade from 0 to 1, against its round's median size, since rules score in units of their own."""
    values = np.array([score or 0.0 for score in scores])
    if not values.size:
        return values
    with np.errstate(over="ignore"):
        # Where the allowances leave most scores at 0, one standard deviation stands in.
        ratios = np.clip(values / (np.median(np.abs(values)) or 1), 1, _HOTTEST_RATIO)
    return np.asarray(np.log(ratios) / np.log(_HOTTEST_RATIO))
