import json
import subprocess

import pytest

from tests.docker.stack import DOCKER_FOLDER, Stack, docker

pytestmark = pytest.mark.compose

TASK = """
import torch
from torch.utils.data import TensorDataset

import fedsieve


def points(seed, count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())


def load_site(site):
    return points(site.index, int((site.path / f"{site.index}.txt").read_text()))


task = fedsieve.Task(model=lambda: torch.nn.Linear(4, 2), data=load_site, test_data=lambda: points(99, 500))
"""


def test_kernels_load_from_the_cache_in_a_read_only_container(image):
    options = ["--rm", "--read-only", "--tmpfs=/tmp", "--network=none", "--env=NUMBA_DEBUG_CACHE=1"]
    said = docker("run", *options, image, "python", "/opt/fedsieve/warm_up.py")
    assert "data loaded" in said
    assert "data saved" not in said


def test_a_mounted_task_trains_with_another_number_of_workers(image, tmp_path):
    project = tmp_path / "my project"
    (project / "data").mkdir(parents=True)
    (project / "task.py").write_text(TASK)
    (project / "config.toml").write_text('task = "task.py:task"\nrounds = 10\n[data]\npath = "data"\n')
    for site in range(3):
        (project / "data" / f"{site}.txt").write_text("200")
    for path in (project, *project.rglob("*")):
        path.chmod(0o755)
    with Stack("own-task.yaml", WORKERS="3", PROJECT=str(project)) as stack:
        stack.compose("up", "--no-build", timeout=180)
        summary = json.loads((stack.copy_results(tmp_path / "run") / "summary.json").read_text())
    assert sorted(summary["workers"]) == ["worker-1", "worker-2", "worker-3"]
    assert summary["rounds"] == 10
    assert summary["metrics"]["accuracy"] > 0.9


def test_make_up_adds_workers_beyond_those_of_the_compose_file(image, tmp_path):
    with Stack(WORKERS="9", SETTINGS="rounds=2 join_wait=600") as stack:
        refusal = stack.compose("run", "--rm", "coordinator", check=False)
        assert "has no worker-9; for WORKERS=9, use `make up`" in refusal
        environment = stack.env | {"COMPOSE_PROJECT_NAME": stack.name}
        subprocess.run(["make", "up"], cwd=DOCKER_FOLDER.parent, env=environment, check=True, timeout=300)
        summary = json.loads((stack.copy_results(tmp_path / "run") / "summary.json").read_text())
    docker("volume", "rm", f"{stack.name}_invite-9")
    assert sorted(summary["workers"]) == [f"worker-{number}" for number in range(1, 10)]
