"""`python -m benchmarks.serving.prompt_lookup`: GenAI's bare engine with and without its drafts."""

import argparse
import random
import time
from statistics import median

import numpy as np
import openvino

from benchmarks.serving.__main__ import artifact
from benchmarks.serving.tasks import TASKS
from modelkiln_serve.chat.template import chat_ids
from modelkiln_serve.engines.base import Sampling
from modelkiln_serve.engines.openvino.batching import create_pipeline
from modelkiln_serve.engines.openvino.generation import generation_config
from modelkiln_serve.engines.openvino.tokenizer import IrTokenizer

# The task, the clients and the temperature.
ROWS = [("edit", 1, 0), ("edit", 1, 0.7), ("chat", 1, 0), ("story", 16, 0), ("json", 1, 0)]


def generate(pipeline, tokenizer, requests, temperature, lookup):
    """Tokens a second, and the replies."""
    prompts, configs = [], []
    for request in requests:
        schema = request.get("response_format", {}).get("json_schema", {}).get("schema")
        sampling = Sampling(temperature=temperature, seed=1, json_schema=schema)
        configs.append(generation_config(sampling, request["max_tokens"], tokenizer.stop_ids))
        configs[-1].update_generation_config(**lookup)
        ids = chat_ids(tokenizer, request["messages"])
        prompts.append(openvino.Tensor(np.array([ids], np.int64)))
    started = time.perf_counter()
    replies = [result.m_generation_ids[0] for result in pipeline.generate(prompts, configs)]
    return sum(map(len, replies)) / (time.perf_counter() - started), replies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", type=int, default=4)
    parser.add_argument("--ngram", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    spec = artifact("HuggingFaceTB/SmolLM2-360M-Instruct", "int4")
    tokenizer = IrTokenizer(spec.path)
    plain = create_pipeline(spec, tokenizer.genai, None, caches_prefixes=True)
    drafting = create_pipeline(
        spec, tokenizer.genai, None, caches_prefixes=True, prompt_lookup=True
    )
    lookup = {"num_assistant_tokens": arguments.draft, "max_ngram_size": arguments.ngram}
    print("| Work | Clients | Temperature | Speed | Same replies |")
    for task, clients, temperature in ROWS:
        source, ratios, same = random.Random(f"{task} {temperature}"), [], []
        for _ in range(arguments.rounds + 1):
            requests = [TASKS[task](source) for _ in range(clients)]
            without, wanted = generate(plain, tokenizer, requests, temperature, {})
            try:
                speed, replies = generate(drafting, tokenizer, requests, temperature, lookup)
            except RuntimeError as error:
                print(f"| {task} | {clients} | {temperature} | fails: {error!a} | |")
                break
            ratios.append(speed / without)
            same += map(list.__eq__, replies, wanted)
        else:
            figures = f"{median(ratios[1:]):.2f} | {sum(same)} of {len(same)}"
            print(f"| {task} | {clients} | {temperature} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
