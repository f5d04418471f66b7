"""Runs the commands and code of the docs, and follows their links.

A `sh` or `python` block is run, and one with a `title` is saved under that name. A page's blocks share a folder.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from docs import api
from tests.support.processes import free_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/**/*.md")]
BLOCK = re.compile(r'^```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)
RUNNERS = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(kind in RUNNERS for kind, *_ in blocks(page))], ids=name_of
)
def test_the_blocks_of_a_page_run(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    port, log = str(free_port()), tmp_path / ".log"
    for kind, title, text in blocks(page):
        text = text.replace("7433", port)
        if title:
            (tmp_path / title).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title).write_text(text, encoding="utf-8")
        elif kind in RUNNERS:
            with log.open("w") as output:
                options = {"cwd": tmp_path, "env": environment, "stdout": output, "stderr": output}
                block = subprocess.Popen([*RUNNERS[kind], text], start_new_session=True, **options)
            try:
                assert block.wait(240) == 0, f"{text}\n{log.read_text()}"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(block.pid, signal.SIGKILL)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_api_reference_says_what_the_docstrings_say():
    assert api.PAGE.read_text(encoding="utf-8") == api.page(), "run `make docs`"
