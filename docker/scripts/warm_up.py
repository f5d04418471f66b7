"""Compiles kernels and bytecode at build time, since a read-only container would do so at every start."""

import importlib

import torch

from fedsieve_common.codecs.interface import warm_up
from fedsieve_common.config.schema import Compression
from fedsieve_common.registry import CODECS

for module in ("attacks.staging", "cli", "runner", "launch.transports", "report.page", "tasks.classification"):
    importlib.import_module(f"fedsieve.{module}")
torch.optim.Adam([torch.zeros(1)]).step()  # imports much of torch that `import torch` leaves out
for scheme in CODECS:
    warm_up(Compression.model_validate({"scheme": scheme}))
