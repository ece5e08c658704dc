"""What the user asked of a lower precision, parsed and found valid."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from pipeline.defaults import MAX_DECODER_ERRORS, MAX_ERROR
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
    kept: tuple[str, ...] = ()
    has_default_bound: bool = False

    @staticmethod
    def of(precision: str, seed: int, settings: QuantizeSettings) -> "Request | None":
        """None if there is nothing to choose or to measure, or if `for_decoder` has the request."""
        if Request.for_decoder(settings):
            return None
        calibration = settings.calibration
        bound, has_samples = settings.max_error, calibration is not None
        if precision not in MIXED_PRECISIONS and not has_samples and bound is None:
            return None
        if precision == "fp32":
            raise UsageError(
                f"{'--calibration' if has_samples else '--max-error'} is for a lower precision.\n"
                "Add --precision int8, int4 or auto, or leave it out."
            )
        _check_values(settings)
        if not has_samples and bound is not None and precision in ("int8", "int4"):
            raise needs_samples("--max-error is measured on real samples")
        return Request(precision, float(bound or MAX_ERROR), calibration, seed, (), bound is None)

    @staticmethod
    def for_decoder(settings: Any) -> "Request | None":
        """Integer weights for `task="generate"`, which need no samples and suit every target."""
        precision = getattr(settings, "precision", None)
        if getattr(settings, "task", None) is None or precision not in MIXED_PRECISIONS:
            return None
        _check_values(settings)
        bound, kept = settings.max_error, getattr(settings, "keep_fp32", None) or ()
        return Request(
            precision, float(bound or MAX_DECODER_ERRORS[precision]), settings.calibration,
            settings.seed, (kept,) if isinstance(kept, str) else tuple(kept),
        )  # fmt: skip

    def repeatable(self, folder: Path) -> "Request":
        """The same for several models, in other processes. An iterable is written to `folder`."""
        if self.calibration is None or is_path(self.calibration):
            return self
        items = OnDisk.written(items_of(self.calibration), folder / "calibration")
        return replace(self, calibration=items)


def _check_values(settings: QuantizeSettings) -> None:
    bound = settings.max_error
    is_number = isinstance(bound, Real) and not isinstance(bound, bool)
    if bound is not None and not (is_number and 0 < bound < math.inf):
        raise UsageError(
            f"max_error is {bound!r}.\nGive a relative error above 0, such as 0.02 for 2%."
        )
    if settings.calibration is not None:
        check_calibration(settings.calibration)


def needs_samples(cause: str) -> UsageError:
    return UsageError(
        f"{cause}.\nGive --calibration (calibration=) a folder of pictures, texts or .npz files."
    )
