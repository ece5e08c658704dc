"""What a repository declares around its model: its image processor, tokenizer and labels."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import tokenizers
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from frontends.frameworks import reason_of
from frontends.huggingface.generation_settings import Vocabulary, declared_generation
from frontends.huggingface.inputs import TOKEN_INPUTS, has_image_processor, has_tokenizer
from frontends.huggingface.loading import Loaded
from frontends.huggingface.picture_steps import picture_steps, processor_name
from frontends.huggingface.repository import Repository
from frontends.protocol import Declared, ExportRequest
from pipeline.runtime.format.processing import (
    Activation,
    Labels,
    PictureSteps,
    Processing,
    TextSteps,
)

# transformers writes about 1e30 for a tokenizer without a limit.
_NO_LIMIT = 10**9
_TRIAL_TEXTS = (
    ("  The cat's café costs $4.50, doesn't it?\n",),
    ("Straße 東京 🐈 UPPER_case",),
    ("Who sat down?", "A cat sat down."),
)


def declared_by(loaded: Loaded, request: ExportRequest, graph: onnx.GraphProto) -> Declared:
    """A processor or a tokenizer that does not load costs the model nothing but those steps."""
    names = _graph_names(loaded.model, request, graph)
    text, tokenizer = _text_steps(loaded, names)
    processing = Processing(
        text=text,
        labels=_labels(loaded.model, request, graph),
        tokenizer=tokenizer,
        could_generate=loaded.model.can_generate(),
    )
    if "pixel_values" not in names or not has_image_processor(
        loaded.model.config, loaded.repository
    ):
        return Declared(processing)
    name, mask = names["pixel_values"], names.get("pixel_mask")
    try:
        processor = loaded.repository.load(transformers.AutoImageProcessor)
        steps = dataclasses.replace(picture_steps(processor), input=name, mask=mask)
    except Exception as error:
        reason = f"its image processor cannot be read ({reason_of(error).partition('. ')[0]})"
        steps = PictureSteps(name, unreproduced=(reason,))
        return Declared(dataclasses.replace(processing, pictures=steps))

    def process(image: Any) -> np.ndarray:
        return np.asarray(processor(image, return_tensors="pt")["pixel_values"])

    processing = dataclasses.replace(processing, pictures=steps)
    return Declared(processing, process, processor_name(processor))


def generation_declared_by(loaded: Loaded) -> Processing:
    """The tokenizer, chat template and generation settings that transformers itself would use."""
    model, repository = loaded.model, loaded.repository
    tokenizer, own, unreproduced = None, None, list[str]()
    if has_tokenizer(repository):
        tokenizer, own, unreproduced = _tokenizers(repository)
    vocabulary = Vocabulary(unreproduced=tuple(unreproduced))
    if tokenizer is not None and own is not None:
        vocabulary = Vocabulary(
            own.to_str(),
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            tokenizer.clean_up_tokenization_spaces,
            tuple(unreproduced),
        )
    config, head = model.config.to_dict(), model.get_output_embeddings()
    size = getattr(head, "out_features", None) or model.config.get_text_config(True).vocab_size
    settings = model.generation_config.to_dict()
    return declared_generation(config, settings, vocabulary, repository, size, TO_LANGUAGE_CODE)


def _graph_names(model: Any, request: ExportRequest, graph: onnx.GraphProto) -> dict[str, str]:
    """By the names of the arguments of `forward`. `--input-names` renames those in their order."""
    takes, names = inspect.signature(model.forward).parameters, [v.name for v in graph.input]
    if all(name in takes for name in names):
        return {name: name for name in names}
    examples = request.example_inputs if isinstance(request.example_inputs, Mapping) else {}
    given = [name for name in takes if name in request.input_shapes or name in examples]
    return dict(zip(given if len(given) == len(names) else takes, names, strict=False))


def _labels(model: Any, request: ExportRequest, graph: onnx.GraphProto) -> Labels | None:
    kind, config = type(model).__name__, model.config
    if not any(task in kind for task in ("Classification", "Detection", "Segmentation")):
        return None
    by_index = {int(index): str(name) for index, name in (config.id2label or {}).items()}
    names = tuple(by_index.get(i, str(i)) for i in range(max(by_index, default=-1) + 1))
    if "Classification" not in kind:
        return Labels(names) if names else None
    outputs = [value.name for value in graph.output]
    is_renamed = request.output_names and not any("logits" in name for name in outputs)
    output = "logits" if "logits" in outputs else outputs[0] if is_renamed else None
    return Labels(names, output, _activation(kind, config)) if names else None


def _activation(kind: str, config: Any) -> Activation:
    """The one that the task's `transformers.pipeline` applies."""
    if not any(f"{task}Classification" in kind for task in ("Image", "Sequence")) or _is_sound(
        config
    ):
        return "softmax"
    if config.problem_type == "regression":
        return "none"
    is_binary = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if is_binary else "softmax"


def _is_sound(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING


def _text_steps(loaded: Loaded, names: Mapping[str, str]) -> tuple[TextSteps | None, str | None]:
    repository = loaded.repository
    if "input_ids" not in names or not has_tokenizer(repository):
        return None, None
    inputs = {names[role]: role for role in TOKEN_INPUTS if role in names}
    tokenizer, own, unreproduced = _tokenizers(repository)
    if own is None:
        return TextSteps(inputs, unreproduced=tuple(unreproduced)), None
    sentences = repository.read_json("sentence_bert_config.json") or {}
    limit = sentences.get("max_seq_length") or tokenizer.model_max_length
    if sentences.get("do_lower_case"):
        lower = [tokenizers.normalizers.Lowercase(), *filter(None, [own.normalizer])]
        own.normalizer = tokenizers.normalizers.Sequence(lower)
    steps = TextSteps(
        inputs,
        max_tokens=int(limit) if limit and limit < _NO_LIMIT else None,
        pad_id=tokenizer.pad_token_id,
        pad_type_id=tokenizer.pad_token_type_id,
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        unreproduced=(*unreproduced, *_steps_of_callers(loaded.model.config, repository)),
    )
    return steps, own.to_str()


def _tokenizers(repository: Repository) -> tuple[Any, Any, list[str]]:
    """That of transformers, the one that the runtime will have, if any, and how they differ."""
    try:
        tokenizer = repository.load(transformers.AutoTokenizer)
        if not hasattr(tokenizer, "backend_tokenizer"):
            return None, None, [f"{type(tokenizer).__name__} is not one of the tokenizers library"]
        own = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        own.no_padding()
        own.no_truncation()
        return tokenizer, own, _differences(tokenizer, own)
    except Exception as error:
        return None, None, [f"its tokenizer cannot be read ({reason_of(error).partition('. ')[0]})"]


def _differences(tokenizer: Any, own: Any) -> list[str]:
    """Some classes of transformers add steps in Python to the tokenizer that they wrap."""
    for parts in _TRIAL_TEXTS:
        theirs, ours = tokenizer(*parts), own.encode(*parts)
        if (theirs["input_ids"], theirs.get("token_type_ids", ours.type_ids)) != (
            ours.ids,
            ours.type_ids,
        ):
            return [f"{type(tokenizer).__name__} has steps of its own"]
    return []


def _steps_of_callers(config: Any, repository: Repository) -> list[str]:
    """Those that the model's usual caller adds to the tokenizer's."""
    settings = repository.read_json("config_sentence_transformers.json") or {}
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    steps = [f"the default prompt {prompt!r}"] if prompt else []
    if config.model_type.startswith("siglip"):
        steps.append("padding to its full length")
    return steps
