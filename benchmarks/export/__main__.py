"""Export time beside the bare converters, and time, memory and disk on large checkpoints."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.export import scale, speed
from modelkiln.formats import BACKENDS
from modelkiln.stages.cache import cache_dir


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("--only", choices=("speed", "scale"))
    parser.add_argument("--formats", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--rounds", type=int, default=3, help="of the speed comparison")
    parser.add_argument("--sizes", nargs="+", choices=scale.SHAPES, default=list(scale.SHAPES))
    options = parser.parse_args()
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="export-benchmark-", dir=cache_dir()) as work:
        if options.only != "scale":
            speed.report(Path(work), options.formats, options.rounds)
        if options.only != "speed":
            scale.report(Path(work), options.formats, options.sizes)


if __name__ == "__main__":
    main()
