"""Tiny language models of transformers, with random weights."""

_USUAL = {
    "vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_LIKE_LLAMA = _USUAL | {
    "intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 128,
}  # fmt: skip
_WINDOWED = _LIKE_LLAMA | {"sliding_window": 9}
_LIKE_BART = {
    "vocab_size": 96, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.15,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "decoder_start_token_id": 1,
}  # fmt: skip
_LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}  # fmt: skip
CONFIGS = {
    "llama": _LIKE_LLAMA | {"tie_word_embeddings": True},
    "mistral": _WINDOWED,
    "qwen2": _WINDOWED | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": _LIKE_LLAMA | {"head_dim": 16},
    "gemma2": _WINDOWED | {
        "head_dim": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0,
        "tie_word_embeddings": False,
    },
    "gemma3_text": _WINDOWED | {
        "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"],
        "tie_word_embeddings": False,
    },
    "cohere": _LIKE_LLAMA,
    "phi": _LIKE_LLAMA | {"partial_rotary_factor": 0.5},
    "phi3": _WINDOWED | {
        "max_position_embeddings": 512, "original_max_position_embeddings": 128,
        "rope_parameters": _LONG_ROPE,
    },
    "mixtral": _LIKE_LLAMA | {"num_local_experts": 4},
    "gpt_oss": _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "doge": _LIKE_LLAMA | {"num_hidden_layers": 1, "keep_window_size": 70},
    "diffllama": _LIKE_LLAMA | {"num_hidden_layers": 1},
    "falcon": _USUAL | {"num_hidden_layers": 1, "alibi": True},
    "gpt2": _USUAL | {"n_positions": 128},
    "bloom": _USUAL,
    "t5": {
        "vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "bart": _LIKE_BART | {"max_position_embeddings": 128},
    "bigbird_pegasus": _LIKE_BART | {
        "decoder_layers": 1, "max_position_embeddings": 128, "block_size": 8, "num_random_blocks": 1,
    },
    "pegasus_x": _LIKE_BART | {
        "decoder_layers": 1, "max_position_embeddings": 128, "block_size": 16,
        "num_global_tokens": 4,
    },
    "m2m_100": _LIKE_BART | {"max_position_embeddings": 128},
    "whisper": _LIKE_BART | {
        "num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 128,
    },
}  # fmt: skip


def tiny_model(kind, **changes):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    head = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    auto = getattr(transformers, f"AutoModelFor{'SpeechSeq2Seq' if kind == 'whisper' else head}")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return auto.from_config(config, attn_implementation="eager").eval()
