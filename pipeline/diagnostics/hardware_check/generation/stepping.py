"""Run the tiny decoder. This is for the GPU's machine, so it needs no compiler."""

from collections.abc import Sequence

import numpy as np

from pipeline.runtime.generation.steps import Decoder, Rows
from pipeline.runtime.model import Model, artifact_of


def forced_logits(model: Model, prompts: Sequence[np.ndarray], expected: np.ndarray) -> np.ndarray:
    """Ours along the reference's tokens, so that a close call cannot change the later steps."""
    rows = Rows(Decoder(artifact_of(model).manifest, model.new_state), len(prompts))
    first = rows.start([prompt.tolist() for prompt in prompts])
    return np.array([first, *map(rows.step, expected[:-1].argmax(-1).tolist())])


def token_faults(model: Model, prompts: Sequence[np.ndarray], expected: np.ndarray) -> list[str]:
    answers = model.generate([*prompts], max_new_tokens=len(expected))
    return [
        f"it generated {answer.tokens}, and onnxruntime {wanted}"
        for answer, wanted in zip(answers, expected.argmax(-1).T.tolist(), strict=True)
        if answer.tokens != wanted
    ]
