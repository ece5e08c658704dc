"""A repository's settings for generation. An ONNX decoder's folder needs no transformers."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from frontends.frameworks import explained
from frontends.huggingface.repository import Repository
from pipeline.errors import ModelWarning
from pipeline.runtime.format.generation import Decoding, Generation, Speech
from pipeline.runtime.format.processing import Processing, TextSteps

Settings = Mapping[str, Any]

# For a model that states no limit, or whose positions are relative.
_USUAL_CONTEXT = 4096
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "n_ctx",
    "context_length",
)
_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
# Settings that would change the tokens, with the values at which they do nothing.
_UNREPRODUCED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "top_h": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


@dataclass(frozen=True)
class Vocabulary:
    """`tokenizer` is the content of a `tokenizer.json`. `chat_template` may be several, by name."""

    tokenizer: str | None = None
    chat_template: Any = None
    special_tokens: Settings = field(default_factory=dict)
    cleans_up_spaces: bool = False
    unreproduced: tuple[str, ...] = ()


def generation_of_folder(folder: Path, vocabulary_size: int) -> Processing:
    """From the files beside an ONNX decoder, as optimum and onnxruntime-genai write them."""
    # Hub repositories keep their graphs in a folder `onnx`, below the other files.
    if folder.name == "onnx" and not (folder / "config.json").exists():
        folder = folder.parent
    repository = Repository(str(folder))
    genai = repository.read_json("genai_config.json") or {}
    config = {**genai.get("model", {}), **(repository.read_json("config.json") or {})}
    settings = repository.read_json("generation_config.json")
    if settings is None:
        settings = {**config, **genai.get("search", {})}
    vocabulary = _vocabulary_in(repository)
    return declared_generation(config, settings, vocabulary, repository, vocabulary_size)


def declared_generation(
    config: Settings,
    settings: Settings,
    vocabulary: Vocabulary,
    repository: Repository,
    vocabulary_size: int,
    language_names: Mapping[str, str] | None = None,
) -> Processing:
    """`config` and `settings` are as in config.json and generation_config.json."""
    settings = {key: value for key, value in settings.items() if value is not None}
    unreproduced = tuple(
        f"{key}={settings[key]}"
        for key, neutral in _UNREPRODUCED.items()
        if settings.get(key, neutral) != neutral
    )
    if unreproduced:
        warnings.warn(
            f"the model's generation settings have {', '.join(unreproduced)}, which generate does "
            "not apply. Its text may differ from that of transformers' defaults.",
            ModelWarning,
            stacklevel=2,
        )

    def tokens(key: str) -> tuple[int, ...]:
        """Without those past the vocabulary, which a small model inherits from its config class."""
        value = settings.get(key, ())
        listed = [value] if isinstance(value, int) else value
        return tuple(token for token in listed if 0 <= token < vocabulary_size)

    has_encoder, speech = bool(config.get("is_encoder_decoder")), None
    if has_encoder:
        speech = _speech(config, settings, repository, language_names or {})
    end_tokens, decoder = tokens("eos_token_id"), _part(config, "text_config", "decoder")
    encoder_length = _context_length(_part(config, "encoder"), "max_encoder_position_embeddings")
    start_tokens = tokens("decoder_start_token_id") or tokens("bos_token_id")
    banned = map(tuple, settings.get("bad_words_ids", ()))
    generation = Generation(
        vocabulary_size,
        context_length=_context_length(
            decoder, "max_target_positions", "max_decoder_position_embeddings"
        ),
        encoder_length=encoder_length if has_encoder and not speech else None,
        defaults=_decoding(settings),
        end_tokens=end_tokens,
        start_tokens=start_tokens[:1] if has_encoder else (),
        first_token=next(iter(tokens("forced_bos_token_id")), None),
        last_token=min(tokens("forced_eos_token_id"), default=None),
        min_length=settings.get("min_length", 0),
        suppressed=tokens("suppress_tokens"),
        suppressed_first=tokens("begin_suppress_tokens"),
        banned=tuple(words for words in banned if len(words) > 1 or words[0] not in end_tokens),
        chat_template=_default_template(vocabulary.chat_template),
        special_tokens={k: v for k, v in vocabulary.special_tokens.items() if isinstance(v, str)},
        cleans_up_spaces=_cleans_up_spaces(vocabulary),
        speech=speech,
        unreproduced=unreproduced,
    )
    text = TextSteps({}, unreproduced=vocabulary.unreproduced) if vocabulary.unreproduced else None
    return Processing(text=text, tokenizer=vocabulary.tokenizer, generation=generation)


def _part(config: Settings, *keys: str) -> Settings:
    """With the settings that are nested under the first of these keys that it has."""
    nested = (config.get(key) for key in keys)
    return {**config, **next((each for each in nested if isinstance(each, dict)), {})}


def _context_length(config: Settings, *own_keys: str) -> int:
    if "relative_attention_num_buckets" in config:
        return _USUAL_CONTEXT
    lengths = (config.get(key) for key in (*own_keys, *_CONTEXT_KEYS))
    length = next((n for n in lengths if isinstance(n, int) and n > 0), _USUAL_CONTEXT)
    return min([length, *_rotary_limits(config)])


def _rotary_limits(config: Settings) -> list[int]:
    """LongRoPE changes its frequencies past a length, and the cached keys would then be stale."""
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    key = "original_max_position_embeddings"
    return [
        limit
        for each in (rotary, *rotary.values())
        if isinstance(each, dict) and each.get("rope_type", each.get("type")) in ("longrope", "su")
        if (limit := each.get(key) or config.get(key))
    ]


def _decoding(settings: Settings) -> Decoding:
    own = ("max_new_tokens", "min_new_tokens", "top_k", "top_p", "min_p", "repetition_penalty")
    stated = {key: settings[key] for key in (*own, "no_repeat_ngram_size") if key in settings}
    stop = settings.get("stop_strings", ())
    return Decoding(
        temperature=settings.get("temperature", 1.0) if settings.get("do_sample") else 0.0,
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
        **stated,
    )


def _default_template(template: Any) -> str | None:
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    return template.get("default") if isinstance(template, dict) else template


def _cleans_up_spaces(vocabulary: Vocabulary) -> bool:
    """transformers ignores the setting for BPE, whose spaces are exact."""
    if not (vocabulary.cleans_up_spaces and vocabulary.tokenizer):
        return False
    return "merges" not in json.loads(vocabulary.tokenizer)["model"]


def _vocabulary_in(repository: Repository) -> Vocabulary:
    if (tokenizer := _text_of(repository, "tokenizer.json")) is None:
        return Vocabulary()
    settings = repository.read_json("tokenizer_config.json") or {}
    stated = {**(repository.read_json("special_tokens_map.json") or {}), **settings}
    special = {f"{role}_token": stated.get(f"{role}_token") for role in _SPECIAL_TOKENS}
    return Vocabulary(
        tokenizer,
        _text_of(repository, "chat_template.jinja") or settings.get("chat_template"),
        {name: t["content"] if isinstance(t, dict) else t for name, t in special.items()},
        bool(settings.get("clean_up_tokenization_spaces")),
    )


def _text_of(repository: Repository, name: str) -> str | None:
    if (path := repository.file(name)) is None:
        return None
    with explained(f"cannot read {path}", "Fetch or save the model again."):
        return path.read_text(encoding="utf-8-sig")


def _speech(
    config: Settings, settings: Settings, repository: Repository, language_names: Mapping[str, str]
) -> Speech | None:
    """None unless the encoder reads log-mel windows. Other encoders are given arrays."""
    extractor = (repository.read_json("processor_config.json") or {}).get("feature_extractor")
    extractor = extractor or repository.read_json("preprocessor_config.json") or {}
    has_windows = {"num_mel_bins", "max_source_positions", "max_target_positions"} <= config.keys()
    kind = extractor.get("feature_extractor_type", "WhisperFeatureExtractor")
    if not has_windows or kind != "WhisperFeatureExtractor":
        return None
    # The encoder halves the frames, and each of its positions is one timestamp.
    timestamp_samples = 2 * (hop_length := extractor.get("hop_length", 160))
    languages, tasks = {}, {}
    if settings.get("is_multilingual", True):
        languages = {n.strip("<|>"): t for n, t in settings.get("lang_to_id", {}).items()}
        tasks = settings.get("task_to_id", {})
    forced = {token for _, token in settings.get("forced_decoder_ids", ())}
    return Speech(
        sampling_rate=extractor.get("sampling_rate", 16000),
        window_samples=config["max_source_positions"] * timestamp_samples,
        fft_size=extractor.get("n_fft", 400),
        hop_length=hop_length,
        mel_bins=config["num_mel_bins"],
        no_timestamps_token=settings.get("no_timestamps_token_id"),
        timestamp_samples=timestamp_samples,
        max_initial_timestamp=settings.get("max_initial_timestamp_index"),
        languages=languages,
        language_names=dict(language_names),
        tasks=tasks,
        language=settings.get("language")
        or next((n for n in languages if languages[n] in forced), None),
        task=settings.get("task") or next((n for n in tasks if tasks[n] in forced), "transcribe"),
    )
