"""The config that both kinds of container read, with the overrides from their environment."""

import os
import shlex
import sys
from pathlib import Path

from fedsieve_common.config.loading import load_config, parse_overrides
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import ConfigError

CONFIG = Path("/project/config.toml")
RUN = os.environ["RUN"]
HOST = "coordinator"
PORT = 7433


def overrides() -> list[str]:
    network = [f"network.listen=0.0.0.0:{PORT}", f"network.advertise={HOST}:{PORT}"]
    return [*shlex.split(os.environ["SETTINGS"]), f"workers={os.environ['WORKERS']}", *network]


def read_config() -> Config:
    try:
        return load_config(CONFIG, parse_overrides(overrides()))
    except ConfigError as error:
        sys.exit(f"Error: {error}")


def invite_file(volume: Path) -> Path:
    return volume / RUN / "worker.invite"


def finished_mark(volume: Path, config: Config) -> Path:
    """The file that tells a worker that no coordinator will wait for it, since the run has all its rounds."""
    return volume / RUN / f"finished-{config.rounds}"
