"""Writes results between their markers in the docs."""

import re
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.rig.watching import ROOT

IMAGES = ROOT / "docs/images"


def show(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    table = "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
    print(f"\n{table}\n", flush=True)
    return table


def publish(name: str, header: Sequence[object], rows: Iterable[Sequence[object]], note: str = "") -> None:
    text = show(header, rows) + (f"\n\n{note}\n" if note else "\n")
    place = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    for path in ROOT.glob("docs/*.md"):
        page, found = place.subn(lambda _: text, path.read_text(encoding="utf-8"))
        if found:
            path.write_text(page, encoding="utf-8")
            return
    raise SystemExit(f"The docs have no place for the table {name}")


def publish_columns(name: str, columns: Mapping[str, Mapping[str, str]], note: str = "") -> None:
    """Each column maps the same row names to its cells."""
    rows = [[row, *(cells[row] for cells in columns.values())] for row in next(iter(columns.values()))]
    publish(name, ["", *columns], rows, note)


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.3g} MB"


def seconds(count: float) -> str:
    value, unit = (count, "s") if count >= 0.9995 else (1000 * count, "ms")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 30 else f"{ratio:.{2 if 0.9 < ratio < 1.3 else 1}f}×"


def contest(theirs: float, ours: float) -> str:
    return f"{seconds(theirs)} / {seconds(ours)} = **{times(theirs / ours)}**"


def beside(ours: float, theirs: float) -> str:
    """Our time, and how many times as long the peer took."""
    return f"{seconds(ours)} ({times(theirs / ours)})"
