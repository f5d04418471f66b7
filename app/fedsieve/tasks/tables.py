"""Reads the CSV files of the built-in tabular tasks."""

import csv
import math
from itertools import compress
from pathlib import Path

from fedsieve_common.errors import TaskError


def read_rows(file: Path) -> dict[int, list[str]]:
    """The cells of each line that has any, by line number, without empty columns. All lines must have as many."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        reader = csv.reader(text.splitlines(), delimiter=max(",;\t", key=text.count), skipinitialspace=True)
        numbered = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except OSError as error:
        raise TaskError(f"Cannot read {file}: {error.strerror}") from None
    except (UnicodeDecodeError, csv.Error) as error:
        raise TaskError(f"{file} is not CSV in UTF-8 ({error}); save it as that") from None
    rows = {line: row for line, row in numbered if any(row)}
    if not rows:
        raise TaskError(f"{file} is empty")
    width = len(next(iter(rows.values())))
    for line, row in rows.items():
        if len(row) != width:
            raise TaskError(f"Line {line} of {file} has {len(row)} values, and its first has {width}")
    filled = [any(column) for column in zip(*rows.values(), strict=True)]
    return {line: list(compress(row, filled)) for line, row in rows.items()}


def as_numbers(cells: list[str], line: int, file: Path) -> list[float]:
    try:
        numbers = [float(cell) for cell in cells]
    except ValueError as error:
        raise TaskError(f"Line {line} of {file}: {error}") from None
    if not all(map(math.isfinite, numbers)):
        raise TaskError(f"Line {line} of {file} holds a value that is not a finite number")
    return numbers
