"""Prints what the image installs, for the Dockerfile and for `make wheels`. Run it beside pyproject.toml."""

import tomllib
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
project = settings["project"]
print(*project["dependencies"], *project["optional-dependencies"]["demo"], sep="\n")
print(*settings["build-system"]["requires"], sep="\n")
