"""The keywords that `bench` and `profile` share."""

import math
from dataclasses import dataclass

from pipeline.data.input_files import Examples
from pipeline.errors import UsageError
from pipeline.runtime.model import check_seed
from pipeline.settings import PathLike, ProgressSettings, RunSettings


@dataclass(frozen=True, kw_only=True)
class TimingSettings(ProgressSettings, RunSettings):
    inputs: Examples | None = None
    seconds: float
    entry: str | None = None
    report: PathLike | None = None

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if not 0 < self.seconds < math.inf:
            raise UsageError(f"cannot time for {self.seconds} seconds.\nGive a positive number.")
