import re
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def test_metrics_follow_the_run(shell):
    shell.configure(rounds=10**6, workers=1)
    shell.join(shell.invite("site"))
    coordinator = shell.start("serve", "network.metrics=127.0.0.1:0")
    coordinator.says("Round 2/")
    with urllib.request.urlopen(re.search(r"http://\S+", coordinator.output)[0]) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["fedsieve_round",] >= 2
    assert samples["fedsieve_workers_connected",] == 1
    assert samples["fedsieve_bytes_total", "up", "payload", "site"] > 0
