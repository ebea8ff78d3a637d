"""The CPU time of publishing 200 small artifacts to a folder, beside that of 20."""

import tempfile
import time
from pathlib import Path

import modelkiln
from tests.support.artifacts import add_artifact


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        models, seconds = Path(work, "models"), {}
        for count in (1, 20, 200):  # The first round pays for the imports.
            for number in range(max(seconds, default=0), count):
                add_artifact(models, name=f"bot{number}")
            start = time.process_time()
            modelkiln.publish(models, Path(work, str(count)))
            seconds[count] = time.process_time() - start
        print(
            f"20: {seconds[20]:.2f} s; 200: {seconds[200]:.2f} s; {seconds[200] / seconds[20]:.1f}x"
        )


if __name__ == "__main__":
    main()
