"""The default export beside the stock quantizer's: KL, replies that loop, and time.

The questions are model-written, and neither the calibration text nor any gate holds them.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.accuracy.contenders import download
from benchmarks.accuracy.scoring import KINDS, Scorer
from benchmarks.export.checkpoints import MODEL
from benchmarks.export.commands import Machine
from modelkiln.gates.probes.servers import bundled_server
from modelkiln.repository.artifact import Artifact
from modelkiln.stages.cache import cache_dir

QUESTIONS = Path(__file__).with_name("questions.txt").read_text().splitlines()
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
_TOKENS, _WORDS = 224, 8


def count_loops(replies: list[str]) -> int:
    """Those whose last eight words stand in them three times."""
    texts = [" ".join(reply.split()) for reply in replies]
    return sum(text.count(" ".join(text.split()[-_WORDS:])) >= 3 for text in texts if text)


def source_replies(source: Path) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(
        CHATS, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**prompts, max_new_tokens=_TOKENS, do_sample=False)
    return tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)


def served_replies(artifact: Artifact, logs: Path) -> list[str]:
    settings = ["--set=context=512", "--set=parallel=16"]
    with (
        bundled_server(artifact.folder, settings, logs, 3600) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        name = artifact.manifest.name
        return list(pool.map(lambda chat: server.ask(name, chat, max_tokens=_TOKENS).text, CHATS))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.defaults", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hub id")
    parser.add_argument("--quants", nargs="+", default=["int4", "Q4_0", "Q4_K_M"])
    parser.add_argument("--prose", type=Path, help="a text to score; default: the built-in prose")
    options = parser.parse_args()

    source = download(options.model)
    scorer = Scorer(source, options.prose)
    loops = count_loops(source_replies(source))
    print(f"\n{options.model}: {loops} of the source's {len(CHATS)} replies loop\n")
    headings = ["File", "Method", *KINDS, "Loops", "Stock's", "Seconds", "Predicted calibration"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|", flush=True)
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="defaults-benchmark-", dir=cache_dir()) as work:
        for quant in options.quants:
            machine, rows = Machine(Path(work, "machine")), []
            # The default goes first, so that it is cold.
            for settings in ([], ["--effort=fast", "--set=gates.skip=[quality, behaviour, tasks]"]):
                flags = "--quant", quant, *settings
                seconds, made = machine.run("export", options.model, *flags)
                artifact = Artifact.open(Path(made["path"]))
                loops = count_loops(served_replies(artifact, Path(work)))
                rows.append((scorer.score(artifact.model_path), loops, seconds, made))
            (kl, loops, seconds, made), (stock_kl, stock_loops, _, _) = rows
            predicted = machine.run("plan", options.model, "--quant", quant)[1]["plan"]
            cells = [quant, made["quantization"]["method"]]
            cells += [f"{kl[kind]:.3f} ({kl[kind] / stock_kl[kind]:.2f}x)" for kind in KINDS]
            cells += [loops, stock_loops, round(seconds), predicted["calibration_seconds"]]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
