"""The hardware check's tiny decoder as a chat model, with a tokenizer of single bytes."""

import dataclasses
import functools

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import pipeline
from pipeline.diagnostics.hardware_check.generation.network import GENERATION, tiny_decoder
from pipeline.loading import model_from
from pipeline.runtime.format.processing import Processing
from pipeline.runtime.model import artifact_of

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}{{ '<s>assistant:' if add_generation_prompt }}"


def byte_tokenizer():
    """Its ids 256 and 257 are <s> and </s>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


@functools.cache
def _artifact():
    return artifact_of(pipeline.compile(tiny_decoder(), target="cpu", verify=False))


def chat_model(has_tokenizer=True, **settings):
    """A new model each time, with these fields of `Generation`."""
    generation = dataclasses.replace(GENERATION, **{"chat_template": TEMPLATE, **settings})
    definition = byte_tokenizer().to_str() if has_tokenizer else None
    processing = Processing(tokenizer=definition, generation=generation)
    manifest = dataclasses.replace(_artifact().manifest, processing=processing)
    return model_from(dataclasses.replace(_artifact(), manifest=manifest), threads=1)
