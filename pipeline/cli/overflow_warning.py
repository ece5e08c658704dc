"""What `run` can say about an overflow, with no reference to compare with."""

import warnings
from collections.abc import Mapping

import numpy as np

from pipeline.runtime.model import Model, artifact_of


def warn_of_overflow(
    model: Model, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]
) -> None:
    if artifact_of(model).manifest.precision != "fp16" or _not_finite(inputs):
        return
    if names := _not_finite(outputs):
        warnings.warn(
            f'output "{names[0]}" holds infinity or NaN, though the inputs are finite. In fp16 '
            "that may be an overflow: `verify` with the same --inputs names the node.",
            stacklevel=2,
        )


def _not_finite(arrays: Mapping[str, np.ndarray]) -> list[str]:
    return [name for name, array in arrays.items() if not np.isfinite(array).all()]
