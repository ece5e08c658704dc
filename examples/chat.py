"""Chat with a model in the terminal. An empty line ends it.

tvm-pipeline compile HuggingFaceTB/SmolLM2-135M-Instruct --task generate -o smol.tvmp
python examples/chat.py smol.tvmp
"""

import sys

import pipeline

model = pipeline.load(sys.argv[1])
messages = []
while question := input("> "):
    messages.append({"role": "user", "content": question})
    stream = model.stream(messages, max_new_tokens=200)
    for piece in stream:
        print(piece, end="", flush=True)
    answer = stream.answer
    messages.append({"role": "assistant", "content": answer.text})
    print(f"\n({answer.cached_tokens} of {answer.prompt_tokens} tokens came from the cache)")
