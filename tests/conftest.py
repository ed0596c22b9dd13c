import os

import pytest
import torch
from hypothesis import settings

os.environ["WANDB_MODE"] = "offline"
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


def pytest_itemcollected(item):
    if item.get_closest_marker("compiles") and not torch.cuda.is_available():
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
