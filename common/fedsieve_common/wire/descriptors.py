"""A connection or a child process takes two file descriptors, and the usual soft limit is 1,024."""

import sys


def allow_many_descriptors() -> None:
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
