"""The process behind a `Nursery`: it imports once, forks, and kills its children when its input closes."""

import importlib
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from fedsieve.launch.tuning import importing, reuse_freed_memory, take_long_turns
from fedsieve_common.wire.descriptors import allow_many_descriptors


def main() -> None:
    orders, reports = os.fdopen(os.dup(0), "rb"), os.dup(1)
    os.dup2(2, 1)  # what a task prints must not reach the pipe
    allow_many_descriptors()
    reuse_freed_memory()
    # The children's collectors would otherwise touch, and so copy, every shared page.
    with importing():
        sys.path[:], compression = pickle.load(orders)
        for module in ("fedsieve.launch.local_workers", "fedsieve.simulation.host", "fedsieve.attacks.registry"):
            importlib.import_module(module)
        importlib.import_module("fedsieve_common.codecs.registry").warm_up(compression)
        preload, works = pickle.load(orders)
        for module in preload:
            importlib.import_module(module)
    # Nothing has started a thread or CUDA yet, which is what makes forking safe.
    context = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
    children = [context.Process(target=_live, args=(work,)) for work in works]
    try:
        for child in children:
            child.start()
    except OSError as error:
        for index in range(len(children)):
            _report(reports, index, f"not all processes could start ({error.strerror}); ask for fewer with --processes")
        return
    threading.Thread(target=_kill_at_end_of_input, args=(children,), daemon=True).start()
    alive = {child.sentinel: index for index, child in enumerate(children)}
    while alive:
        # Polled too, because a killed child's own children keep its sentinel open.
        wait(list(alive), timeout=1)
        for sentinel, index in list(alive.items()):
            if (code := children[index].exitcode) is not None:
                del alive[sentinel]
                ending = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
                _report(reports, index, f"its process {ending}")


def _report(reports: int, index: int, cause: str) -> None:
    with suppress(BrokenPipeError):
        os.write(reports, f"{index} {cause}\n".encode())


def _kill_at_end_of_input(children: Sequence[BaseProcess]) -> None:
    os.read(0, 1)
    for child in children:
        child.kill()


def _live(work: bytes) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    take_long_turns()
    pickle.loads(work)()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


if __name__ == "__main__":
    try:
        main()
    except EOFError:  # the caller died before it gave its orders
        pass
    except Exception:
        traceback.print_exc()
    # A normal exit would wait for the children, who wait for this process to end, and would tear torch down.
    os._exit(0)
