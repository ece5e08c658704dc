"""Make each engine's form of a model.

python -m scripts.generation_benchmark.models KIND MODEL PRECISION DESTINATION
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

# The opening of the Declaration of Independence, on which divergences are measured.
PASSAGE = (
    "When in the Course of human events, it becomes necessary for one people to dissolve the "
    "political bands which have connected them with another, and to assume among the powers of the "
    "earth, the separate and equal station to which the Laws of Nature and of Nature's God entitle "
    "them, a decent respect to the opinions of mankind requires that they should declare the "
    "causes which impel them to the separation."
)
QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a list.")
ANSWER_TOKENS = 96
SPEECH = (
    "The weather was cold this morning, so we took the early train to the city. After lunch we "
    "walked along the river and talked about our plans for the summer. My sister wants to visit "
    "the mountains, but I would rather stay near the sea. In the evening we found a small "
    "restaurant behind the station, and we did not get home until midnight."
)


def ours(model: str, precision: str, destination: Path) -> None:
    import pipeline

    pipeline.compile(model, task="generate", target="cpu", precision=precision).save(
        destination, source=False
    )


def genai(model: str, precision: str, destination: Path) -> None:
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", model]
    command += ["-o", str(destination), "-c", f"{destination}.cache", "-p", precision, "-e", "cpu"]
    subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)


def gguf(model: str, precision: str, destination: Path) -> None:
    """In float32, for llama-quantize. It serves for speed alone, so it has no tokenizer."""
    import gguf
    import ml_dtypes  # noqa: F401  It gives numpy the checkpoint's bfloat16.
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    writer = gguf.GGUFWriter(destination, "llama")
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
    ):
        add(config[key])
    writer.add_tokenizer_model("none")
    renaming = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(model, "model.safetensors")).items():
        stem = renaming.get_name(name.removesuffix(".weight"))
        writer.add_tensor(f"{stem}.weight", weight.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ctranslate2(model: str, precision: str, destination: Path) -> None:
    """In float32. CTranslate2 quantizes as it loads."""
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(model, copy_files=["tokenizer.json"]).convert(str(destination))


def reference(model: str, precision: str, destination: Path) -> None:
    """Texts as tokens, and transformers' log-probabilities after each of them."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    texts = [tokenizer(PASSAGE, return_tensors="pt")["input_ids"]]
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        texts.append(network.generate(**prompt, max_new_tokens=ANSWER_TOKENS, do_sample=False))
    with torch.no_grad():
        scores = [network(tokens).logits[0].log_softmax(-1).numpy() for tokens in texts]
    with destination.open("wb") as file:
        np.savez(
            file,
            tokens=torch.cat(texts, 1)[0].numpy(),
            lengths=[tokens.shape[1] for tokens in texts],
            log_probabilities=np.concatenate(scores),
        )


def speech(model: str, precision: str, destination: Path) -> None:
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "155", "-w", destination, SPEECH], check=True)


if __name__ == "__main__":
    kind, name, width, path = sys.argv[1:]
    makers = (ours, genai, gguf, ctranslate2, reference, speech)
    {maker.__name__: maker for maker in makers}[kind](name, width, Path(path))
