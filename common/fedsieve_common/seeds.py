"""Every seed of a run, derived from the one in its config."""

import hashlib


def derive_seed(seed: int, *labels: int | str) -> int:
    """The first 8 bytes, little-endian, of the SHA-256 of `seed/label/...` in UTF-8."""
    path = "/".join(str(label) for label in (seed, *labels))
    return int.from_bytes(hashlib.sha256(path.encode()).digest()[:8], "little")


def round_seed(seed: int, round_number: int) -> int:
    return derive_seed(seed, "round", round_number)


def job_seed(seed: int, round_number: int, site: int) -> int:
    return derive_seed(seed, "worker", round_number, site)
