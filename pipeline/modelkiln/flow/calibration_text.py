"""Makes a target's calibration text: the user's, or built-in text and what the model writes."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from modelkiln.flow.method import sampled_tokens
from modelkiln.flow.plan import Plan
from modelkiln.flow.stand_in import calibration_author
from modelkiln.quantize import jobs
from modelkiln.quantize.inputs import BUILT_IN_TEXT, Windows, window_length
from modelkiln.recipe.model import Target
from modelkiln.source.describe import cached_result
from modelkiln.source.fetch import Checkpoint
from modelkiln.stages.run import Run


def calibration_windows(
    plan: Plan, source: Checkpoint, target: Target, tokens: int, run: Run
) -> Windows:
    """Returns windows of token ids, of at most `tokens` in all."""
    options, spec, what = target.calibration, source.spec(run), "making calibration text"
    count = max(1, tokens // window_length(source.info))
    # The built-in text is more varied than a model's own, and takes no time to write.
    text = options.text or BUILT_IN_TEXT

    def cached(inputs: object, make: Callable[[], Windows]) -> Windows:
        def write(path: Path) -> None:
            path.write_text(json.dumps(make()))

        file = cached_result("calibration.json", source, run, (source.fingerprint, inputs), write)
        return list(json.loads(file.read_bytes()))

    read = run.job(jobs.calibration.file_windows, what, paths=source.paths)
    windows = cached((text, count), partial(read, spec, text, count))
    if not sampled_tokens(target, tokens) or not (lacking := count - len(windows)):
        return windows
    author = calibration_author(plan, source, target, run)

    def sample() -> Windows:
        with author.open() as stand_in:
            label = "Sampling calibration text"
            job = run.job(jobs.calibration.sampled_windows, what, label, paths=source.paths)
            return job(spec, stand_in, lacking, options.seed)

    return windows + cached((lacking, options.seed, author.identity), sample)
