"""The coordinator's memory at each ratio."""

from benchmarks.rig.steady import Workload, fedsieve_cost
from benchmarks.rig.tables import megabytes, publish

WORKERS, PARAMETERS = 100, 2_000_000
SETTINGS = ('ratio = "auto"', "ratio = 256", "ratio = 16", 'scheme = "none"')


def main() -> None:
    def peak(parameters: int, setting: str) -> int:
        return fedsieve_cost(Workload(WORKERS, parameters, processes=4), 1, f"compression.{setting}").peak

    idle = peak(1000, SETTINGS[0])
    cells = [megabytes(peak(PARAMETERS, setting) - idle) for setting in SETTINGS]
    publish("memory", ["", *(f"`{setting}`" for setting in SETTINGS)], [["Above idle", *cells]])
