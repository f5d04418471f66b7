import pytest

from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.messages import Job
from fedsieve_server.transport.interface import OpenJobs


@pytest.fixture
def jobs():
    jobs = OpenJobs()
    for worker in ("sent", "unsent"):
        jobs.assign(worker, Job(1, RoundKey(0), 0, 2), size_limit=10)
    jobs.get("sent").sent = True
    return jobs


def test_a_job_of_the_open_round_is_due_again_after_a_reconnection(jobs):
    jobs.reset("sent")
    assert jobs.get("sent")
    assert not jobs.awaited("sent")


@pytest.mark.parametrize("release", [OpenJobs.close, OpenJobs.reset])
def test_only_a_job_that_was_sent_outlives_its_round(jobs, release):
    jobs.end_round()
    assert (jobs.current, jobs.get("unsent")) == ({}, None)
    assert jobs.awaited("sent").job.round == 1
    release(jobs, "sent")
    assert not jobs.get("sent")
