import random

import pytest

from fedsieve_common.errors import StoreError
from fedsieve_common.messages import ModelVersion, Step
from fedsieve_server.store.run_store import Journal, RecentSteps, pack_record, read_records


@pytest.fixture
def written(tmp_path):
    generator = random.Random(0)
    records = [[generator.randbytes(generator.randrange(20)) for _ in range(count)] for count in (3, 0, 1, 4)]
    packed = [b"".join(pack_record(record)) for record in records]
    return tmp_path / "journal", records, packed


def test_a_journal_cut_anywhere_keeps_its_whole_records_and_takes_more(written):
    path, records, packed = written
    data = b"".join(packed)
    for size in range(len(packed[0]), len(data) + 1):
        path.write_bytes(data[:size])
        whole = sum(len(b"".join(packed[: count + 1])) <= size for count in range(len(packed)))
        found, end = read_records(path)
        assert found == records[:whole]
        Journal(path, end).append([b"next"])
        assert read_records(path)[0] == [*records[:whole], [b"next"]]


@pytest.mark.parametrize("tail", [bytes(4096), b"garbage" * 50])
def test_a_tail_that_was_never_written_is_dropped(written, tail):
    path, records, packed = written
    path.write_bytes(b"".join(packed) + tail)
    assert read_records(path) == (records, len(b"".join(packed)))


def test_any_flipped_bit_before_the_last_record_is_damage(written):
    path, _, packed = written
    for position in range(len(b"".join(packed[:-1]))):
        data = bytearray(b"".join(packed))
        data[position] ^= 1 << position % 8
        path.write_bytes(data)
        with pytest.raises(StoreError, match="damaged"):
            read_records(path)


def test_a_replica_gets_the_steps_that_it_missed_only_while_they_are_smaller_than_a_snapshot():
    recent = RecentSteps(ModelVersion(0, 0, b""), snapshot_size=1000)
    for number in range(1, 21):
        recent = recent.extended(Step(number, 0, bytes(100), b"", b"", digest=number, unchanged=bytes(20)))
    # With their framing, five steps are 890 bytes and six are 1,068; the snapshot is 1,058.
    assert [step.round for step in recent.since(15, 15)] == [16, 17, 18, 19, 20]
    assert recent.since(14, 14) is None
