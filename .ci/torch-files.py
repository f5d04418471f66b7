"""Lists the files of torch and of all that it requires, relative to site-packages, for lending one installation.

With --any-python, lists only the packages that serve every version of Python, which include CUDA's libraries.
"""

import sys
from importlib.metadata import distribution

from packaging.requirements import Requirement

waiting, seen, files = [Requirement("torch")], set(), set()
while waiting:
    wanted = waiting.pop()
    if (key := (wanted.name, frozenset(wanted.extras))) in seen:
        continue
    seen.add(key)
    package = distribution(wanted.name)
    for needed in map(Requirement, package.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
            waiting.append(needed)
    if "--any-python" not in sys.argv or "Tag: py3-none" in package.read_text("WHEEL"):
        files |= {str(file) for file in package.files if file.parts[0] != ".."}
print(*sorted(files), sep="\n")
