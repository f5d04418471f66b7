"""One model and one replica that play any number of workers in turn."""

from contextlib import suppress
from multiprocessing.connection import Client

import torch

from fedsieve.blueprint import Blueprint
from fedsieve.simulation.engine import Order, Report
from fedsieve_client.answering import answer, last_words
from fedsieve_client.trainer import Trainer
from fedsieve_common.errors import FedsieveError
from fedsieve_common.messages import Failure, Update
from fedsieve_common.model.user_code import user_traceback
from fedsieve_common.task import Site


class Host:
    def __init__(self, blueprint: Blueprint) -> None:
        torch.set_num_threads(blueprint.threads)
        self._blueprint = blueprint
        settings = blueprint.config.for_workers()
        self._trainer = Trainer(blueprint.task_for(settings), settings, blueprint.config.device)
        self._conducts = blueprint.conducts()
        self._frozen_digest = self._trainer.binding.frozen_digest()

    @torch.enable_grad()  # a host may share its thread with a caller who turned them off
    def work(self, order: Order) -> Report:
        trainer, config = self._trainer, self._blueprint.config
        if order.frozen is not None:
            trainer.binding.load_frozen(order.frozen)
            self._frozen_digest = trainer.binding.frozen_digest()
        if order.snapshot:
            stamp, body = order.snapshot
            trainer.replica.write_at(0, body)
            trainer.replica.adopt(stamp)
        for step in order.steps:
            trainer.replica.apply(step)
        answers: list[Update | Failure] = []
        tracebacks = {}
        for index, job in order.jobs:
            try:
                answers.append(
                    answer(trainer, Site(index, config.workers, config.data.path), job, self._conducts[index])
                )
            except FedsieveError as error:
                answers.append(last_words(error))
                if traceback := user_traceback(error):
                    tracebacks[index] = traceback
        return Report(trainer.replica.stamp(), self._frozen_digest, answers, tracebacks)


def serve_orders(blueprint: Blueprint, address: str, key: bytes, number: int) -> None:
    """The life of a host process of the local engine."""
    host = Host(blueprint)
    # The coordinator's end closes, or is reset if it was killed, when there is nothing more to do.
    with suppress(EOFError, ConnectionError), Client(address, authkey=key) as connection:
        connection.send(number)
        while True:
            connection.send(host.work(connection.recv()))
