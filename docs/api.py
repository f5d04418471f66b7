"""Writes docs/api.md from the docstrings of the public names. `make docs` runs it."""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fedsieve
from fedsieve import extending
from fedsieve_common.model.batches import Batches
from fedsieve_server.detection.public import BymiResult, DetectorResult

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "`fedsieve`": [getattr(fedsieve, name) for name in fedsieve.__all__],
    "What those pass or return": [Batches, BymiResult, DetectorResult],
    "`fedsieve.extending`": [getattr(extending, name) for name in extending.__all__],
}


def prose(docstring: str) -> str:
    """A docstring as Markdown: its `Args` and `Attributes` become lists."""
    text = re.sub(r"\n {8}", " ", docstring)
    return re.sub(r"(?m)^(Args|Attributes):\n", "", re.sub(r"(?m)^ {4}(\w+):", r"- `\1`:", text))


def call(function: Any) -> str:
    """How it is called, without annotations."""
    found = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found if parameter.name != "self"]
    return f"{function.__name__}{inspect.Signature(bare)}"


def entry(thing: Any) -> Iterator[str]:
    yield f"### `{thing.__name__}`"
    if not (inspect.isabstract(thing) or thing is Batches or (inspect.isclass(thing) and issubclass(thing, Exception))):
        yield f"`{call(thing)}`"
    yield prose(inspect.cleandoc(thing.__doc__))
    for name, member in vars(thing).items():
        if not name.startswith("_") and isinstance(member, property) and member.__doc__:
            yield f"**`.{name}`** {prose(member.__doc__)}"
        elif not name.startswith("_") and inspect.isfunction(member) and member.__doc__:
            abstract = " (abstract)" if getattr(member, "__isabstractmethod__", False) else ""
            yield f"**`.{call(member)}`**{abstract} {prose(inspect.cleandoc(member.__doc__))}"


def page() -> str:
    blocks = ["# Python API", "`make docs` writes this page from the docstrings."]
    for title, things in SECTIONS.items():
        blocks += [f"## {title}", *(block for thing in things for block in entry(thing))]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
