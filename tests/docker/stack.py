"""A Compose project under test."""

import json
import os
import secrets
import subprocess
import time
from pathlib import Path

DOCKER_FOLDER = Path(__file__).parents[2] / "docker"
_SETTINGS = ("WORKERS", "ATTACKERS", "ATTACK", "SETTINGS", "RUN", "PATIENCE", "PROJECT")


def docker(*arguments, env=None, timeout=600, check=True):
    done = subprocess.run(["docker", *map(str, arguments)], env=env, capture_output=True, text=True, timeout=timeout)
    assert not (check and done.returncode), f"{arguments}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout + done.stderr


class Stack:
    def __init__(self, *extra_files, **settings):
        self.name = f"fedsieve-test-{secrets.token_hex(3)}"
        self.network = f"{self.name}_default"
        self.coordinator = f"{self.name}-coordinator-1"
        self.out = "/runs/test"
        self.env = {key: value for key, value in os.environ.items() if key not in _SETTINGS}
        self.env |= {"RUN": "test", **settings}
        self._files = [f"--file={DOCKER_FOLDER / name}" for name in ("compose.yaml", *extra_files)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.compose("logs", "--tail=25", check=False))
        self.compose("down", "--volumes", "--remove-orphans", "--timeout=1")

    def compose(self, *arguments, **options):
        return docker("compose", "--project-name", self.name, *self._files, *arguments, env=self.env, **options)

    def worker(self, number):
        return f"{self.name}-worker-{number}-1"

    def inspect(self):
        """By container name."""
        ids = docker("ps", "--all", "--quiet", f"--filter=label=com.docker.compose.project={self.name}").split()
        return {container["Name"].lstrip("/"): container for container in json.loads(docker("inspect", *ids))}

    def history(self):
        """Empty while the coordinator is down."""
        text = docker("exec", self.coordinator, "cat", f"{self.out}/rounds.jsonl", check=False)
        return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]

    def await_round(self, wanted):
        """Until a round yet to be committed has answers from exactly the `wanted` replicas."""
        known, names = len(self.history()), {f"worker-{number}" for number in wanted}
        self.until(lambda: any(set(record["workers"]) == names for record in self.history()[known:]), sorted(names))

    def until(self, condition, what, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"Waited {seconds} s for {what}"
            time.sleep(0.3)

    def copy_results(self, destination):
        self.compose("cp", f"coordinator:{self.out}", destination)
        return destination
