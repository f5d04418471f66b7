import os
import shutil

import pytest

from benchmarks.system.interfaces import reconcile
from tests.support.processes import TOY


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2")
def test_an_interface_counts_the_ledgers_bytes_plus_a_header_a_packet():
    for direction in reconcile(TOY, workers=2, rounds=150).values():
        assert direction.interface > 1.1 * direction.ledger
        assert abs(direction.unexplained) < 0.01 * direction.ledger + 1448 * direction.retransmitted
