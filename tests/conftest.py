import os

import pytest

from tests.support.processes import shell_in

# Many processes share few cores here, and idle OpenMP threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Keeps the default folder of `join --state` out of the home folder."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state-home"))


@pytest.fixture
def shell(tmp_path):
    with shell_in(tmp_path) as opened:
        yield opened
