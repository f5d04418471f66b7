"""Starts local processes through one parent that imports torch for all of them, and that dies with its caller."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

import cloudpickle

from fedsieve.blueprint import Blueprint
from fedsieve_common.errors import TaskError


class Nursery:
    """Start it early: it imports while the caller does. Its pipes join two processes of one user, never the network."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(blueprint.threads))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedsieve.launch.incubator"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | threads | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )
        self._watcher: threading.Thread | None = None
        self._send((sys.path, blueprint.config.compression))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._watcher is None:
            self._process.kill()
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()
        if self._watcher:
            self._watcher.join()
        self._process.stdout.close()

    def hatch(self, works: Sequence[Callable[[], None]], on_exit: Callable[[int, str], None]) -> None:
        """A process for each of `works`. `on_exit` is called from another thread, with its index and how it ended."""
        try:
            pickled = [cloudpickle.dumps(work) for work in works]
        except (TypeError, NameError, pickle.PicklingError) as error:
            raise TaskError(f"The task cannot be copied to other processes ({error}); put it in a file") from None
        self._watcher = threading.Thread(target=self._watch, args=(len(works), on_exit), daemon=True)
        self._watcher.start()
        # On a thread, because the pipe blocks until the imports are done.
        threading.Thread(target=self._send, args=((self._preload(len(works)), pickled),), daemon=True).start()

    def _preload(self, processes: int) -> list[str]:
        """The first use of torch.optim imports as much again as torch. With a core each, children can do that."""
        from fedsieve_client.local_loop import may_use_torch_optim

        blueprint = self._blueprint
        task = blueprint.task_for(blueprint.config.for_workers())
        shared = processes > blueprint.cores and may_use_torch_optim(task, blueprint.config.training)
        return ["torch._dynamo"] if shared else []

    def _send(self, order: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError, ValueError):  # `_watch` reports a process that has gone
            pickle.dump(order, self._process.stdin)
            self._process.stdin.flush()

    def _watch(self, count: int, on_exit: Callable[[int, str], None]) -> None:
        assert self._process.stdout
        alive = set(range(count))
        for line in self._process.stdout:
            number, cause = line.decode().rstrip().split(" ", 1)
            alive.discard(int(number))
            on_exit(int(number), cause)
        for index in alive:
            on_exit(index, "its launcher ended")
