"""What the user asked of a lower precision, parsed and found valid."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from pipeline.defaults import MAX_ERROR
from pipeline.errors import UsageError
from pipeline.quantizing.samples.reading import check_calibration, is_path, items_of
from pipeline.quantizing.samples.store import OnDisk
from pipeline.settings import MIXED_PRECISIONS, QuantizeSettings


@dataclass(frozen=True)
class Request:
    precision: str
    max_error: float
    calibration: Any
    seed: int

    @staticmethod
    def of(precision: str, seed: int, settings: QuantizeSettings) -> "Request | None":
        """None if there is nothing to choose or to measure."""
        calibration = settings.calibration
        bound, has_samples = settings.max_error, calibration is not None
        if precision not in MIXED_PRECISIONS and not has_samples and bound is None:
            return None
        if precision == "fp32":
            raise UsageError(
                f"{'--calibration' if has_samples else '--max-error'} is for a lower precision.\n"
                "Add --precision int8, int4 or auto, or leave it out."
            )
        is_number = isinstance(bound, Real) and not isinstance(bound, bool)
        if bound is not None and not (is_number and 0 < bound < math.inf):
            raise UsageError(
                f"max_error is {bound!r}.\nGive a relative error above 0, such as 0.02 for 2%."
            )
        if has_samples:
            check_calibration(calibration)
        elif bound is not None and precision in ("int8", "int4"):
            raise needs_samples("--max-error is measured on real samples")
        return Request(precision, MAX_ERROR if bound is None else float(bound), calibration, seed)

    def repeatable(self, folder: Path) -> "Request":
        """The same for several models, in other processes. An iterable is written to `folder`."""
        if self.calibration is None or is_path(self.calibration):
            return self
        items = OnDisk.written(items_of(self.calibration), folder / "calibration")
        return replace(self, calibration=items)


def needs_samples(cause: str) -> UsageError:
    return UsageError(
        f"{cause}.\nGive --calibration (calibration=) a folder of pictures, texts or .npz files."
    )
