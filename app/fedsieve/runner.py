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

from fedsieve.display.progress import showing_progress
from fedsieve.report.refresh import refreshing_report
from fedsieve.run_spec import RunSpec
from fedsieve.summary import write_summary
from fedsieve_client.site_state import SiteFolder, decode_local
from fedsieve_common.codecs.interface import warm_up
from fedsieve_common.errors import RunError, StoreError
from fedsieve_common.model.fates import plain_names
from fedsieve_common.model.saving import save_tensors
from fedsieve_common.model.user_code import generators_restored
from fedsieve_common.text import counted
from fedsieve_server.rounds.coordinator import Coordinator
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.transport.interface import Transport

log = logging.getLogger("fedsieve")

type OpenTransport = Callable[[Coordinator], AbstractAsyncContextManager[Transport]]


def run_federation(
    spec: RunSpec, folder: RunFolder, open_transport: OpenTransport, progress: bool, reopen: bool = False
) -> Coordinator:
    """Plays a run to its end over a transport.

    With `reopen` the transport is opened even for a finished run, whose workers may not have heard that it is.
    """
    config = spec.config
    # Screening multiplies small matrices, after each of which BLAS threads would spin on the workers' cores.
    with showing_progress(config, progress) as show, generators_restored(), threadpool_limits(1, user_api="blas"):
        coordinator = Coordinator(config, spec.task_for(config.for_workers()), folder)
        warm_up(config.compression)
        done = coordinator.store.round
        if done >= config.rounds:
            log.info(
                "%s holds %s already; raise `rounds`, or choose another --out", folder.path, counted(done, "round")
            )
        elif done:
            log.info("Resuming %s after round %d", folder.path, done)

        async def play() -> None:
            async with open_transport(coordinator) as transport:
                with _keeping_summary(spec, coordinator):
                    await coordinator.run(transport, show)

        if done < config.rounds or reopen:
            _run_to_end(play())
        else:
            with _keeping_summary(spec, coordinator):
                coordinator.save_model()
        _save_local_tensors(spec, coordinator)
    return coordinator


def _save_local_tensors(spec: RunSpec, coordinator: Coordinator) -> None:
    """Writes each site's local tensors, where the sites kept their state in the run folder."""
    folder, binding = coordinator.store.folder, coordinator.model.binding
    entries = binding.layout.having("local")
    if not (entries and folder.site_states.exists()):
        return
    plain = plain_names(binding.model, [name for entry in entries for name in entry.names])
    for index, worker in enumerate(spec.names):
        if local := decode_local(SiteFolder(folder.site_states / str(index)).read(coordinator.store.round + 1) or b""):
            with folder.writing():
                folder.local.mkdir(exist_ok=True)
                tensors = {plain[name]: local[entry.names[0]] for entry in entries for name in entry.names}
                save_tensors(tensors, folder.local / f"{worker}.safetensors")


@contextmanager
def _keeping_summary(spec: RunSpec, coordinator: Coordinator) -> Iterator[None]:
    """Keeps the summary and the report true to how the run stands, however it ends."""
    folder = coordinator.store.folder
    write = partial(write_summary, spec, folder, coordinator.totals)
    write("running", "")
    with refreshing_report(folder):
        try:
            yield
        except BaseException as error:
            with suppress(StoreError):
                write("failed" if isinstance(error, Exception) else "interrupted", str(error))
            if isinstance(error, RunError) and (kept := coordinator.store.round):
                raise RunError(f"{str(error).rstrip('.')}. The model of round {kept} is in {folder.model}") from None
            raise
        write("finished", "")


def _run_to_end(work: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_beside_the_running_loop(work)
    return asyncio.run(work)


def _run_beside_the_running_loop(work: Coroutine[Any, Any, None]) -> None:
    """Runs `work` on another thread. A notebook has a loop in this one already, and interrupts only this one."""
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
