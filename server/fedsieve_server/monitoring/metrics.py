"""The run as Prometheus metrics."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedsieve_common.config.schema import Network
from fedsieve_common.errors import ConfigError
from fedsieve_common.wire.address import Address
from fedsieve_server.store.history import RunTotals

log = logging.getLogger("fedsieve")


@contextmanager
def exporting_metrics(network: Network, totals: RunTotals, connected: Callable[[], int]) -> Iterator[None]:
    if network.metrics == "off":
        yield
        return
    registry = CollectorRegistry()
    registry.register(_RunCollector(totals, connected))
    ProcessCollector(registry=registry)
    host, port = Address.parse(network.metrics)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        if "metrics" in network.model_fields_set:
            raise ConfigError(
                f"Cannot serve metrics on {network.metrics}: {error.strerror}; change network.metrics"
            ) from None
        # Nobody chose the default port, so a second federation on the host need not fail over it.
        server, _ = start_http_server(0, host, registry)
    log.info("Metrics are at http://%s/metrics", Address(host, server.server_port))
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


class _RunCollector(Collector):
    def __init__(self, totals: RunTotals, connected: Callable[[], int]) -> None:
        self._totals = totals
        self._connected = connected

    def collect(self) -> Iterator[Metric]:
        totals = self._totals
        yield GaugeMetricFamily("fedsieve_round", "The last committed round.", totals.rounds)
        yield GaugeMetricFamily("fedsieve_workers_connected", "Workers with an open stream.", self._connected())
        yield CounterMetricFamily("fedsieve_dense_bytes", "What float32 FedAvg would move.", totals.bytes["dense"])
        metrics = GaugeMetricFamily("fedsieve_model_metric", "The model's latest metrics.", labels=["name"])
        for name, value in totals.metrics.items():
            metrics.add_metric([name], value)
        seconds = GaugeMetricFamily("fedsieve_round_seconds", "Where the last round's time went.", labels=["phase"])
        for phase, value in (totals.last["seconds"] if totals.last else {}).items():
            seconds.add_metric([phase], value)
        traffic = CounterMetricFamily("fedsieve_bytes", "The byte ledger.", labels=["worker", "direction", "kind"])
        events = {
            event: CounterMetricFamily(f"fedsieve_{event}", text, labels=["worker"])
            for event, text in (
                ("flagged", "Rounds in which screening dropped the worker."),
                ("differed", "Rounds in which the worker differed from the rest, and was kept."),
                ("reduced", "Rounds in which the worker was kept, yet counted for less."),
                ("refused", "Messages of the worker that broke the protocol."),
                ("missed", "Rounds that closed without the worker's answer."),
            )
        }
        for name, worker in list(totals.workers.items()):
            for event, family in events.items():
                family.add_metric([name], getattr(worker, event))
            for column, count in worker.traffic.items():
                kind, direction = column.split("_")
                traffic.add_metric([name, direction, kind], count)
        yield from (metrics, seconds, traffic, *events.values())
