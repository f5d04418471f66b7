"""What surrounds the rounds in every mode: the display, the event loop, the summary and the report."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from fedsieve.blueprint import Blueprint
from fedsieve.display.progress import showing_progress
from fedsieve.launch.tuning import reuse_freed_memory
from fedsieve.report.freshness import keeping_fresh
from fedsieve.summary import write_summary
from fedsieve_common.codecs.registry import warm_up
from fedsieve_common.errors import RunError, StoreError
from fedsieve_common.model.user_code import generators_restored
from fedsieve_common.text import counted
from fedsieve_server.rounds.coordinator import Coordinator
from fedsieve_server.rounds.fleet import Fleet
from fedsieve_server.store.folder import RunFolder

log = logging.getLogger("fedsieve")

type OpenFleet = Callable[[Coordinator], AbstractAsyncContextManager[Fleet]]


def conduct(
    blueprint: Blueprint, folder: RunFolder, open_fleet: OpenFleet, progress: bool, reopen: bool
) -> Coordinator:
    """With `reopen`, the fleet is opened even for a finished run, whose workers may not have heard that it is."""
    config = blueprint.config
    reuse_freed_memory()
    # Screening multiplies small matrices, after each of which BLAS threads would spin on the workers' cores.
    with showing_progress(config, progress) as show, generators_restored(), threadpool_limits(1, user_api="blas"):
        coordinator = Coordinator(config, blueprint.task_for(config.for_workers()), folder)
        warm_up(config.compression)
        done = coordinator.store.round
        if done >= config.rounds:
            log.info(
                "%s holds %s already; raise `rounds`, or choose another --out", folder.path, counted(done, "round")
            )
        elif done:
            log.info("Resuming %s after round %d", folder.path, done)

        async def play() -> None:
            async with open_fleet(coordinator) as fleet:
                with _summed_up(blueprint, coordinator):
                    await coordinator.run(fleet, lambda record: show(record, coordinator.tally))

        if done < config.rounds or reopen:
            _run_to_end(play())
        else:
            with _summed_up(blueprint, coordinator):
                coordinator.save_model()
    return coordinator


@contextmanager
def _summed_up(blueprint: Blueprint, coordinator: Coordinator) -> Iterator[None]:
    """Keeps the summary and the report true to how the run stands, however it ends."""
    folder = coordinator.store.folder
    sum_up = partial(write_summary, blueprint, folder, coordinator.tally)
    sum_up("running", "")
    with keeping_fresh(folder):
        try:
            yield
        except BaseException as error:
            with suppress(StoreError):
                sum_up("failed" if isinstance(error, Exception) else "interrupted", str(error))
            if isinstance(error, RunError) and (kept := coordinator.store.round):
                raise RunError(f"{str(error).rstrip('.')}. The model of round {kept} is in {folder.model}") from None
            raise
        sum_up("finished", "")


def _run_to_end(work: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_beside_the_running_loop(work)
    return asyncio.run(work)


def _run_beside_the_running_loop(work: Coroutine[Any, Any, None]) -> None:
    """A notebook has a loop in this thread already, and interrupts only this thread."""
    interrupted = threading.Event()

    async def until_interrupted() -> None:
        task = asyncio.create_task(work)
        while not (task.done() or interrupted.is_set()):
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        await task

    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, until_interrupted()).result()
        finally:
            interrupted.set()
