"""EDEN by its authors' `srrcomp`: its error, or its seconds to encode and decode, for each number of bits."""

import json
import sys
from functools import partial

import numpy as np
import srrcomp
import torch

from benchmarks.rig.timing import seconds_a_call


def error(eden: srrcomp.Eden, x: torch.Tensor, bits: int) -> float:
    return float((eden.decompress(eden.compress(x, bits, 1)) - x).double().square().sum() / x.double().square().sum())


def speed(eden: srrcomp.Eden, x: torch.Tensor, bits: int) -> list[float]:
    encode = partial(eden.compress, x, bits, 1)
    return [seconds_a_call(encode), seconds_a_call(partial(eden.decompress, encode()))]


if __name__ == "__main__":
    wanted, file, *widths = sys.argv[1:]
    measure = partial({"error": error, "speed": speed}[wanted], srrcomp.Eden(gpuacctype="torch"))
    print(json.dumps([measure(torch.from_numpy(np.load(file)), int(bits)) for bits in widths]))
