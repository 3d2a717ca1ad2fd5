"""`TEST_DEVICE=cuda` runs the tests on a GPU, with tensors that are large enough for races to show."""

import copy
import os
import subprocess
import sys
import textwrap

import torch
from torch import nn

from tensorferry.torch import offload

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
IS_CUDA = DEVICE == "cuda"
WIDTH = 2048 if IS_CUDA else 128
LAYER = 4 * WIDTH * WIDTH


def mlp(layers=8):
    return nn.Sequential(
        *(it for _ in range(layers) for it in (nn.Linear(WIDTH, WIDTH), nn.GELU()))
    )


def batch(*dims):
    return torch.randn(*dims or [WIDTH // 2], WIDTH, device=DEVICE)


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def twins(model, budget=None, **options):
    """The plain model on the device, the offloaded one, and its handle."""
    plain = copy.deepcopy(model).to(DEVICE)
    return plain, model, offload(model, budget or size_of(model) // 2, DEVICE, **options)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def has_swapped(handle):
    stats = handle.stats()
    assert stats["evictions"] > 0 and stats["bytes_to_device"] > stats["budget"]
    assert stats["peak_reserved"] <= stats["budget"]


def run(program, *arguments):
    """Runs a program in a fresh process, which must end in time and without a complaint."""
    command = [sys.executable, "-c", f"DEVICE = {DEVICE!r}\n{textwrap.dedent(program)}"]
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=200, check=False
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.strip()
