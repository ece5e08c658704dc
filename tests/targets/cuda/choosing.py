"""Builds in which tasks take other candidates than their rule's."""

from unittest import mock

import numpy as np

import pipeline
from pipeline.target_names import resolve_target
from tests.conftest import HAS_GPU
from tests.targets.cuda.taking_turns import TakingTurns

DEVICE = "cuda" if HAS_GPU else "emulator:checked"


def compile_in_turns(model, target, precision, first=0):
    spec = TakingTurns(**vars(resolve_target(target)), first=first)
    with mock.patch("pipeline.build_options.resolve_target", return_value=spec):
        return pipeline.compile(model, precision=precision, device=DEVICE, verify=False)


def eighths(rng, *shape):
    """Numbers that are halves too, and whose sums of products are exact. So any error is a fault."""
    return (rng.integers(-8, 9, shape) / 8).astype(np.float32)
