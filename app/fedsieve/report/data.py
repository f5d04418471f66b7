"""All that the page shows of one run, in a size that does not grow with its rounds."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from fedsieve.report.timeline import Timeline
from fedsieve.report.verdict_map import VerdictMap
from fedsieve_server.store.history import RoundRecord
from fedsieve_server.store.totals import RunTotals


class ReportData:
    def __init__(self, records: Iterable[RoundRecord] = (), mapped: range | None = None) -> None:
        """Adds up these records. With `mapped`, the map of verdicts spends its whole budget on those rounds."""
        self._mapped = mapped
        self._totals = RunTotals()
        self._timeline = Timeline()
        self._map = VerdictMap()
        self._dense: Counter[str] = Counter()
        for record in records:
            self.add(record)

    def add(self, record: RoundRecord) -> None:
        self._totals.add(record)
        self._timeline.add(record)
        if self._mapped is None or record["round"] in self._mapped:
            self._map.add(record)
        self._dense.update(dense_by_worker(record))

    def export(self) -> dict[str, Any]:
        summary = self._totals.summary()
        for name in summary["workers"]:
            self._map.row(name)  # a worker can move bytes and never be asked
        workers = [{"name": name, "dense": self._dense[name], **summary["workers"][name]} for name in self._map.rows]
        return summary | {"workers": workers, "timeline": self._timeline.export(), "map": self._map.export()}


def dense_by_worker(record: RoundRecord) -> dict[str, int]:
    """What float32 FedAvg would have moved: the model both ways, for each worker that answered."""
    return dict.fromkeys(record["workers"], record["bytes"]["dense"] // max(1, len(record["workers"])))
