"""Real pictures and sentences, in two sets that share nothing: one to calibrate on, one to test on.

The pictures are random crops of the photographs that scikit-image ships. The sentences are the
quotations and sayings of Debian's package fortunes-min.
"""

import importlib.util
import re
import sys
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

Part = Literal["calibration", "test"]
PHOTOGRAPHS: dict[Part, tuple[str, ...]] = {
    "calibration": (
        "astronaut.png", "brick.png", "coins.png", "grass.png", "ihc.png", "motorcycle_left.png",
        "retina.jpg",
    ),
    "test": (
        "camera.png", "chelsea.png", "clock_motion.png", "coffee.png", "gravel.png",
        "hubble_deep_field.jpg", "rocket.jpg",
    ),
}  # fmt: skip
FORTUNES = Path("/usr/share/games/fortunes")


def write_crops(part: Part, count: int, folder: Path) -> list[Path]:
    """Squares of 40% to 100% of a photograph's shorter side, half of them mirrored."""
    if not (package := importlib.util.find_spec("skimage")) or not package.origin:
        sys.exit("The pictures are scikit-image's: pip install scikit-image")
    names, rng = PHOTOGRAPHS[part], np.random.default_rng(0)
    photographs = [Image.open(Path(package.origin).with_name("data") / name) for name in names]
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:04}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        photograph = photographs[number % len(names)]
        side = int(min(photograph.size) * rng.uniform(0.4, 1))
        left, top = (int(rng.integers(length - side + 1)) for length in photograph.size)
        crop = photograph.crop((left, top, left + side, top + side)).convert("RGB")
        crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.integers(2) else crop
        crop.save(path, quality=95)
    return paths


def sentences(part: Part, count: int) -> list[str]:
    """Those of 5 to 40 words, without the lines that name their authors."""
    if not FORTUNES.is_dir():
        sys.exit("The sentences are Debian's: apt-get install fortunes-min")
    text = "".join((FORTUNES / name).read_text() for name in ("fortunes", "literature"))
    entries = (re.split(r"\n\s*--", entry)[0].split() for entry in text.split("\n%\n"))
    found = sorted({" ".join(words) for words in entries if 5 <= len(words) <= 40})
    np.random.default_rng(0).shuffle(found)
    return (found[:128] if part == "calibration" else found[128:])[:count]
