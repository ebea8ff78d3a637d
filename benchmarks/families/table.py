"""Writes the sweep's results into docs/models.md. Families with the same results share a row."""

import json
from collections import Counter, defaultdict
from pathlib import Path

PAGE = Path("docs/models.md")
START, END = "<!-- python -m benchmarks.families writes this -->", "<!-- to here -->"
FORMATS = ("openvino", "gguf")


def cell(result):
    if result is None:
        return "no converter"
    if result["outcome"] == "passed":
        return "passed"
    reason = " ".join(result["reason"].split()).replace("|", "/")
    reason = reason.partition(": ")[2] or reason
    alone = "" if result["converts"] else " The converter alone fails too."
    outcome = "refused early" if result["outcome"] == "refused" else "**stopped**"
    return f"{outcome}: {reason.split('; ')[0][:160].rstrip('.')}.{alone}"


def write(folder, families, others):
    rows, counts, unbuilt = defaultdict(list), Counter(), []
    for name in families:
        if not (folder / "sources" / name).exists():
            unbuilt.append(name)
            continue
        files = (folder / "results" / f"{name}.{format}.json" for format in FORMATS)
        results = [json.loads(file.read_text()) if file.exists() else None for file in files]
        rows[tuple(map(cell, results))].append(name)
        for result in filter(None, results):
            counts["passed"] += result["outcome"] == "passed"
            counts["convertible"] += result.get("converts", True)
            counts["all"] += 1
    lines = [
        f"Of {counts['all']} exports, the converter alone can make {counts['convertible']}, and "
        f"**{counts['passed']}** of those ({counts['passed'] / counts['convertible']:.0%}) pass.",
        "",
        "| `model_type` | OpenVINO | GGUF |",
        "|---|---|---|",
        *(
            f"| {', '.join(names)} | {' | '.join(cells)} |"
            for cells, names in sorted(rows.items(), key=lambda row: -len(row[1]))
        ),
        "",
        f"Not buildable as a decoder from the code in transformers: {', '.join(unbuilt)}; "
        f"and {others} more architectures that only llama.cpp's converter lists.",
    ]
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text("\n".join([before + START, *lines, END + rest.partition(END)[2]]))
