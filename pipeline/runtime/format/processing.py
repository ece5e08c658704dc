"""What comes before a model and after it: how pictures and text become inputs, and its labels."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.errors import UsageError
from pipeline.runtime.format.generation import Generation
from pipeline.runtime.format.records import record_from

Activation = Literal["softmax", "sigmoid", "none"]


@dataclass(frozen=True)
class Normalization:
    """value = (pixel * scale - mean) / std, for pixels from 0 to 255. None means not stated.

    `scale` defaults to 1/255 for a float tensor, and to 1 for an integer one.
    """

    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        factors = [*(self.std or ()), 1 if self.scale is None else self.scale]
        if 0 in factors or not all(map(math.isfinite, [*factors, *(self.mean or ())])):
            raise UsageError("--scale, --mean and --std must be finite.\nOnly the mean may be 0.")

    @property
    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Resize:
    """`filter` names one of Pillow's. Each side is rounded to a `multiple`. By `rule`:

    - `stretch` gives exactly `height` and `width`. The others keep the aspect ratio.
    - `shortest_edge` brings that edge to `height`, unless the other would pass `longest_edge`.
    - `fit` gives the largest size inside `height` and `width`, and `cover` the smallest around.
    - `least_change` matches whichever of the two needs the scale that is nearer to 1.
    """

    rule: Literal["stretch", "shortest_edge", "fit", "cover", "least_change"]
    height: int
    width: int
    filter: str = "bicubic"
    longest_edge: int | None = None
    multiple: int = 1


@dataclass(frozen=True)
class PictureSteps:
    """Resize, crop the centre, normalize. They are for `input`, or without it for any picture.

    A crop that is larger than the picture pads it with the colour `fill`. `rounding` places a crop
    that cannot be centred exactly: transformers rounds down, and torchvision to the nearest.
    `mask` is an input that marks each pixel as real. `unreproduced` names the steps that the model
    declares and that these do not cover.
    """

    input: str | None = None
    resize: Resize | None = None
    crop: tuple[int, int] | None = None
    rounding: Literal["down", "nearest"] = "down"
    fill: tuple[int, ...] = ()
    bgr: bool = False
    normalization: Normalization = Normalization()
    mask: str | None = None
    unreproduced: tuple[str, ...] = ()

    def overridden(self, given: Normalization) -> "PictureSteps":
        merged = dataclasses.replace(self.normalization, **given.stated)
        return dataclasses.replace(self, normalization=merged)


@dataclass(frozen=True)
class TextSteps:
    """`inputs` maps the model's inputs to `input_ids`, `attention_mask` or `token_type_ids`.

    `max_tokens` is the length that the model was made for. `unreproduced` is as for pictures.
    """

    inputs: dict[str, str]
    max_tokens: int | None = None
    pad_id: int | None = None
    pad_type_id: int = 0
    padding_side: str = "right"
    truncation_side: str = "right"
    unreproduced: tuple[str, ...] = ()


@dataclass(frozen=True)
class Labels:
    """The classes' names. A classifier's `output` has a value for each; a detector has none such.

    `activation` turns those values into scores.
    """

    names: tuple[str, ...]
    output: str | None = None
    activation: Activation = "none"


@dataclass(frozen=True)
class Processing:
    """`tokenizer` is the content of a `tokenizer.json`. It is too large for the JSON form.

    A model `could_generate` if it was built without a cache, but has the head for one.
    """

    pictures: PictureSteps = PictureSteps()
    text: TextSteps | None = None
    labels: Labels | None = None
    tokenizer: str | None = dataclasses.field(default=None, repr=False)
    generation: Generation | None = None
    could_generate: bool = False

    def to_json(self) -> dict[str, Any]:
        return {k: v for k, v in dataclasses.asdict(self).items() if k != "tokenizer"}

    @staticmethod
    def from_json(data: dict[str, Any], tokenizer: str | None = None) -> "Processing":
        pictures = data.get("pictures", {})
        resize = record_from(Resize, pictures["resize"]) if pictures.get("resize") else None
        normalization = record_from(Normalization, pictures.get("normalization", {}))
        return Processing(
            record_from(PictureSteps, pictures, resize=resize, normalization=normalization),
            record_from(TextSteps, data["text"]) if data.get("text") else None,
            record_from(Labels, data["labels"]) if data.get("labels") else None,
            tokenizer,
            Generation.from_json(data["generation"]) if data.get("generation") else None,
            bool(data.get("could_generate")),
        )
