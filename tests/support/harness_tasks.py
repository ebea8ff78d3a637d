"""Task files for lm-evaluation-harness, with model-written items. They need no download."""

import json
import os
from importlib.util import find_spec

import pytest

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Egypt": "Cairo",
    "Spain": "Madrid",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Canada": "Ottawa",
    "Greece": "Athens",
}
STORY = "The ferry to {} leaves at nine. Its cook sells tea, and the café on deck 2 sells soup. "


def require_harness():
    """Skips the test without the `eval` extra, except in CI, which installs it."""
    if not find_spec("lm_eval"):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("lm_eval is not installed; `make install` installs it")


def write_task(folder, name, rows, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (data := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    known = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    known |= {"doc_to_text": "question", "doc_to_target": "answer"}
    # JSON is YAML too.
    (file := folder / f"{name}.yaml").write_text(json.dumps(known | config))
    return file


def metrics(*names, **keys):
    return [{"metric": name, **keys} for name in names]


def write_choices(folder, name, rows):
    """Each row has a `question`, its `choices`, and the `answer`'s index."""
    config = {"doc_to_choice": "choices", "metric_list": metrics("acc", "acc_norm")}
    return write_task(folder, name, rows, output_type="multiple_choice", **config)


def write_generation(folder, name, rows, max_tokens=4):
    settings = {"until": ["\n", "."], "max_gen_toks": max_tokens, "do_sample": False}
    matching = metrics("exact_match", aggregation="mean", regexes_to_ignore=["^ "])
    config = {"generation_kwargs": settings, "metric_list": matching}
    return write_task(folder, name, rows, output_type="generate_until", **config)


def write_perplexity(folder, name, texts):
    rows = [{"answer": text} for text in texts]
    config = {"doc_to_text": "", "metric_list": metrics("word_perplexity", "bits_per_byte")}
    return write_task(folder, name, rows, output_type="loglikelihood_rolling", **config)


def write_capitals(folder, capitals=CAPITALS):
    """Writes a task of each kind: `choose`, `write` and `read`, whose last text is long."""
    cities = list(capitals.values())
    rows = [{"question": f"The capital of {k} is", "answer": v} for k, v in capitals.items()]
    choices = [
        row | {"choices": [cities[at - 1], cities[at], cities[at - 2]], "answer": 1}
        for at, row in enumerate(rows)
    ]
    write_choices(folder, "choose", choices)
    write_generation(folder, "write", rows)
    write_perplexity(folder, "read", [STORY.format("Oslo"), "".join(map(STORY.format, cities * 3))])
    return folder
