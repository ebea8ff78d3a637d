"""Prints each file's size and KL, and modelkiln's KL as a ratio to the best peer's."""

import argparse
from pathlib import Path

from benchmarks.accuracy.contenders import (
    AUTO,
    COMPARISONS,
    IR,
    Q4_0,
    STOCK_TYPES,
    Contender,
    Workshop,
    download,
)
from benchmarks.accuracy.plot import Point, plot
from benchmarks.accuracy.scoring import KINDS, MEAN, Scorer
from modelkiln.recipe.keys import DEFAULT_TOKENS
from modelkiln.stages.cache import cache_dir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Files of one type differ by a little metadata, or by a few matrices that an imatrix promotes.
_SAME_SIZE = 1.005
_COLUMNS = (*KINDS, MEAN)

Scores = dict[Contender, dict[str, float]]


def _rivals(ours: Contender, peers: list[Contender]) -> list[Contender]:
    """Of the same type; for `auto`, of any GGUF type that is no larger."""
    if ours.label.startswith(AUTO):
        return [p for p in peers if p.path.is_file() and p.size <= ours.size * _SAME_SIZE]
    return [peer for peer in peers if peer.label.split()[0] == ours.label.partition("-")[0]]


def _print_ratios(ours: list[Contender], peers: list[Contender], scores: Scores) -> None:
    print("\n| modelkiln | Best peer | " + " | ".join(_COLUMNS) + " |")
    print("|---" * (len(_COLUMNS) + 2) + "|")
    for mine in ours:
        if rivals := _rivals(mine, peers):
            best = min(rivals, key=lambda peer: scores[peer][MEAN])
            ratios = (f"{scores[mine][kind] / scores[best][kind]:.2f}x" for kind in _COLUMNS)
            print(f"| {' | '.join([mine.label, f'{best.tool} {best.label}', *ratios])} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hub id")
    parser.add_argument("--prose", type=Path, help="a text to score; default: the built-in prose")
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=[Q4_0, AUTO, IR])
    parser.add_argument("--size-of", nargs="+", default=[Q4_0], help="`auto` gets their sizes")
    parser.add_argument(
        "--rivals",
        nargs="*",
        default=STOCK_TYPES,
        help="stock types, for `auto`; Q4_K_S:Q8_0 also sets the embedding's and the head's",
    )
    parser.add_argument("--tokens", type=int, default=DEFAULT_TOKENS, help="of calibration text")
    parser.add_argument("--budgets", nargs="+", type=int, default=[], help="more sizes, in MB")
    parser.add_argument("--work", type=Path, default=cache_dir() / "accuracy-benchmark")
    parser.add_argument("--reuse", action="store_true", help="resume: keep modelkiln's files too")
    parser.add_argument("--auto-round", action="store_true", help="a slow peer; install it first")
    parser.add_argument("--plot", type=Path, help="write an SVG here")
    options = parser.parse_args()

    name = options.model.rpartition("/")[2]
    source = download(options.model)
    folder = options.work / f"{name}-{options.tokens}"
    workshop = Workshop(
        source, folder, options.tokens, options.budgets, options.size_of, options.rivals
    )
    scorer = Scorer(source, options.prose)
    peers, ours = workshop.peers(options.only), workshop.ours(options.only, options.reuse)
    peers += [workshop.auto_round()] if options.auto_round else []

    print(f"\n{name}, calibrated on {options.tokens} tokens\n")
    print("| Tool | File | MB | " + " | ".join(_COLUMNS) + " |")
    print("|---" * (len(_COLUMNS) + 3) + "|")
    scores: Scores = {}
    for each in sorted(peers + ours, key=lambda each: (each.path.is_file(), each.size)):
        scores[each] = scorer.score(each.path)
        cells = [f"{each.size / 1e6:.1f}", *(f"{scores[each][kind]:.4f}" for kind in _COLUMNS)]
        print(f"| {each.tool} | {each.label} | {' | '.join(cells)} |", flush=True)
    _print_ratios(ours, peers, scores)
    if seconds := workshop.cold_seconds(first := ours[0].label):
        times = f"{seconds[0]:.0f} s against {seconds[1]:.0f} s, {seconds[0] / seconds[1]:.2f}x"
        print(f"\nA cold {first}, against converting, llama-imatrix and llama-quantize: {times}")
    if options.plot:
        points = [Point(c.label, c.size / 1e6, scores[c]["prose"], c in ours) for c in scores]
        options.plot.write_text(plot(name, points), encoding="utf-8")


if __name__ == "__main__":
    main()
