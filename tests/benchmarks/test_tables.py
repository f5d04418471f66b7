import re

from benchmarks.rig.watching import ROOT


def test_every_table_in_the_docs_is_written_by_one_benchmark_and_each_has_its_place():
    def found(pattern, files):
        return sorted(name for file in ROOT.glob(files) for name in re.findall(pattern, file.read_text("utf-8")))

    written = found(r'publish(?:_columns)?\(\s*"([\w-]+)"', "benchmarks/**/*.py")
    assert written
    assert written == found(r"(?s)<!-- ([\w-]+) -->\n.*?<!-- /\1 -->", "docs/*.md")
