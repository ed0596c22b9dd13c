from types import SimpleNamespace

import pytest
import torch

from rlhf.models.runner import compiles, fuses


@pytest.mark.parametrize(
    ("device", "stage", "key", "fused", "compiled"),
    [
        ("cuda", None, None, True, True),
        ("cuda", 2, None, True, False),
        ("cuda", 3, None, True, False),
        ("cuda", 2, True, True, True),
        ("cuda", None, False, False, False),
        ("cpu", None, None, False, False),
        ("cpu", None, True, False, True),
    ],
)
def test_compiling_beside_deepspeed_or_on_a_cpu_must_be_asked_for(device, stage, key, fused, compiled):
    job, ranks = SimpleNamespace(compile=key), SimpleNamespace(device=torch.device(device), zero_stage=stage)
    assert (fuses(job, ranks), compiles(job, ranks)) == (fused, compiled)
