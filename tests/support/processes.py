"""Runs `fedsieve` commands as real processes, forked from a server that has imported torch once."""

import json
import multiprocessing
import os
import random
import socket
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

TOY = Path(__file__).with_name("toy.py")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["fedsieve.cli", "fedsieve.runner", "fedsieve.launch.transports", "torch._dynamo", "fedsieve.modes"]
)


def wait_until(condition, seconds=120, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return result


def free_port():
    """Below the ports that the kernel hands out, so that it stays free while a coordinator is down."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def history(out):
    path = Path(out, "rounds.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


def _main(arguments, log, environment, prepare):
    from fedsieve.cli import main

    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    if prepare:
        prepare()
    sys.argv = ["fedsieve", *arguments]
    main()


class Command:
    def __init__(self, arguments, log, environment, prepare):
        self._log = log
        log.touch()
        self.process = _context.Process(target=_main, args=([*map(str, arguments)], log, environment, prepare))
        self.process.start()

    @property
    def output(self):
        return self._log.read_text()

    def wait(self, seconds=180):
        self.process.join(seconds)
        assert self.process.exitcode is not None, f"still running:\n{self.output}"
        return self.process.exitcode

    def succeeds(self):
        assert self.wait() == 0, self.output
        return self.output

    def fails(self):
        assert self.wait() == 1, self.output
        assert "Traceback" not in self.output
        return self.output

    def says(self, text):
        wait_until(lambda: text in self.output or self.process.exitcode is not None, what=repr(text))
        assert text in self.output

    def kill(self):
        self.process.kill()
        self.process.join()


class Shell:
    """An operator's terminal, with one config and one run folder at hand."""

    def __init__(self, folder):
        self.folder = folder
        self.out = folder / "out"
        self.config = folder / "config.toml"
        self.address = f"127.0.0.1:{free_port()}"
        self.commands = []

    def __call__(self, *arguments, environment=None, prepare=None):
        log = self.folder / f"command-{len(self.commands)}.log"
        environment = {"XDG_STATE_HOME": str(self.folder / "state-home")} | (environment or {})
        self.commands.append(Command(arguments, log, environment, prepare))
        return self.commands[-1]

    def configure(self, rounds, workers, extra="", task="task"):
        self.config.write_text(
            f'task = "{TOY}:{task}"\nrounds = {rounds}\nworkers = {workers}\ntraining.steps = 2\n'
            f'network.listen = "{self.address}"\nnetwork.metrics = "off"\n{extra}\n'
        )

    def start(self, mode, *settings, out=None, **options):
        overrides = [word for setting in settings for word in ("--set", setting)]
        return self(mode, self.config, "--out", out or self.out, *overrides, **options)

    def invite(self, name, address=None, out=None):
        output = self("invite", name, "--out", out or self.out, "--address", address or self.address).succeeds()
        return Path(output.splitlines()[-1])

    def join(self, invite, *arguments, task="task", **options):
        return self("join", invite, "--task", f"{TOY}:{task}", *arguments, **options)


@contextmanager
def shell_in(folder):
    shell = Shell(folder)
    try:
        yield shell
    finally:
        for command in shell.commands:
            command.kill()
