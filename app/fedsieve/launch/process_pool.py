"""Local child processes, forked from the standard library's fork server so that torch is imported once for all."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, Self

import cloudpickle
from threadpoolctl import threadpool_limits

from fedsieve.run_spec import RunSpec
from fedsieve.tasks.loading import is_built_in
from fedsieve_common.errors import RunError, TaskError
from fedsieve_common.wire.channel import allow_many_descriptors

# Elsewhere it is not safe to fork once torch has loaded.
_CONTEXT = (
    multiprocessing.get_context("forkserver") if sys.platform == "linux" else multiprocessing.get_context("spawn")
)


class ProcessPool:
    """A number of processes, which end with the `with` block or with their parent.

    Make it early: the fork server imports torch while the caller does.
    """

    def __init__(self, spec: RunSpec, size: int) -> None:
        self.size = size
        self._threads = spec.threads
        self._processes: list[BaseProcess] = []
        self._watcher: threading.Thread | None = None
        allow_many_descriptors()
        if sys.platform == "linux":
            # The first use of torch.optim imports as much again as torch. With a core each, children do that sooner.
            without_optim = is_built_in(spec.config.task) and spec.config.training.is_plain_sgd
            shared = ["torch._dynamo"] if size > spec.cores and not without_optim else []
            _CONTEXT.set_forkserver_preload(["fedsieve.launch.preload", *shared])
            with _main_module_hidden():
                forkserver.ensure_running()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        if self._watcher:
            self._watcher.join()
        for process in self._processes:
            process.join()

    def start(
        self, work: Callable[[Any], None], arguments: Iterable[object], on_exit: Callable[[int, str], None]
    ) -> None:
        """Runs `work(argument)` in a process for each argument.

        `on_exit` is called from another thread, with a process's index and how it ended.
        """
        pickled, environment = pickle_task(work, "other processes"), dict(os.environ)
        try:
            with _main_module_hidden():
                for argument in arguments:
                    process = _CONTEXT.Process(target=_run_child, args=(pickled, argument, environment, self._threads))
                    process.start()
                    self._processes.append(process)
        except (OSError, EOFError) as error:
            cause = getattr(error, "strerror", None) or "the fork server ended"
            raise RunError(f"Not all processes could start ({cause}); ask for fewer with --processes") from None
        self._watcher = threading.Thread(target=self._watch, args=(on_exit,), daemon=True)
        self._watcher.start()

    def _watch(self, on_exit: Callable[[int, str], None]) -> None:
        alive: dict[Any, int] = {process.sentinel: index for index, process in enumerate(self._processes)}
        while alive:
            for sentinel in wait(list(alive)):
                process = self._processes[index := alive.pop(sentinel)]
                process.join()
                code = process.exitcode or 0
                on_exit(
                    index, "its process " + (f"was killed by signal {-code}" if code < 0 else f"exited with {code}")
                )


def pickle_task(holder: object, destination: str) -> bytes:
    """Pickles something that holds a task. What a script or a notebook defines goes by value."""
    try:
        return bytes(cloudpickle.dumps(holder))
    except (TypeError, NameError, pickle.PicklingError) as error:
        raise TaskError(f"The task cannot be copied to {destination} ({error}); put it in a file") from None


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Keeps `multiprocessing` from running the caller's script again in each child, so that it needs no main guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _run_child(work: bytes, argument: object, environment: dict[str, str], threads: int) -> None:
    import torch

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # what a task prints is part of the log
    # The fork server's own environment is that of the first run in this program.
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(threads)
    threadpool_limits(1, user_api="blas")
    pickle.loads(work)(argument)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
