import os
import subprocess
import sys

import torch
from torch import nn

from fedsieve_common.model.portable_init import PortableArithmetic
from fedsieve_common.model.replica import digest_of
from tests.support.tracing import ROOT


def varied():
    torch.manual_seed(5)
    model = nn.Sequential(
        nn.Linear(300, 1001),
        nn.Embedding(99, 37),
        nn.LSTM(30, 50),
        nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last),
        nn.TransformerEncoderLayer(32, 4),
        nn.utils.parametrizations.weight_norm(nn.Linear(50, 50)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(50, 50)),
    )
    nn.init.kaiming_normal_(model[3].weight)
    for name, start in {
        "orthogonal": nn.init.orthogonal_(torch.empty(64, 64)),
        "truncated": nn.init.trunc_normal_(torch.empty(99, 99), std=0.02),
        "few": torch.randn(3),
        "scaled": torch.randn(100, 7) * 0.02,
        "like": torch.randn_like(model[0].weight),
        "normal": torch.normal(1, 0.1, (30, 30)),
        "own": torch.randn(50, generator=torch.Generator().manual_seed(1)),
        "places": torch.sin(torch.arange(100.0)[:, None] * torch.exp(torch.arange(0, 64, 2) * -0.14)),
    }.items():
        model.register_buffer(name, start)
    return model.state_dict()


def digests():
    with PortableArithmetic():
        portable = varied()
    return [digest_of(each.contiguous().numpy().tobytes() for each in state.values()) for state in (portable, varied())]


def test_it_builds_the_model_that_torch_would_to_within_rounding():
    with PortableArithmetic():
        portable = varied()
    torch.testing.assert_close(portable, varied(), atol=1e-5, rtol=1e-5)


def test_a_cpu_without_vector_instructions_builds_the_same_bits():
    code = f"from {__name__} import digests; print(*digests())"
    plain = os.environ | {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
    printed = subprocess.run([sys.executable, "-c", code], env=plain, cwd=ROOT, capture_output=True, check=True).stdout
    (portable, native), (portable_there, native_there) = digests(), map(int, printed.split())
    assert portable == portable_there
    assert native != native_there or torch.backends.cpu.get_cpu_capability() == "DEFAULT"
