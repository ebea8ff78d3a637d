"""The stock quantizers, each given the calibration text that modelkiln uses."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from modelkiln.common.progress import SILENT
from modelkiln.flow.calibration_text import calibration_windows
from modelkiln.flow.planning import planned
from modelkiln.formats.gguf import toolchain
from modelkiln.recipe.loading import load_recipe
from modelkiln.recipe.model import Target
from modelkiln.source.fetch import fetch_source
from modelkiln.source.stages import runnable
from modelkiln.stages.run import start_run
from modelkiln_serve.common.cores import usable_cores


def write_calibration(source: Path, tokens: int, folder: Path) -> None:
    from transformers import AutoTokenizer

    # As an export asks for it, so that both read one cache entry.
    with start_run(SILENT) as run, planned(load_recipe(source), run) as plan:
        checkpoint = runnable(fetch_source(plan.source, run), run)
        windows = calibration_windows(plan, checkpoint, Target(format="gguf"), tokens, run)
    text = "".join(map(AutoTokenizer.from_pretrained(source).decode, windows))
    (folder / "windows.json").write_text(json.dumps(windows), encoding="utf-8")
    (folder / "text.txt").write_text(text, encoding="utf-8")


def float_gguf(source: Path, folder: Path) -> None:
    converter = toolchain.converter_folder() / "convert_hf_to_gguf.py"
    _run(sys.executable, converter, source, "--outfile", folder / "model.gguf")


def float_ir(source: Path, folder: Path) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    options = {"ov_config": OVConfig(dtype="auto"), "library_name": "transformers"}
    main_export(str(source), folder, task="text-generation-with-past", **options)


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:].decode(errors='replace')}")


def llama_imatrix(program: Path, full: Path, calibration: Path, folder: Path) -> None:
    options = ["-c", 256, "--parse-special", "--no-escape", "--no-ppl", "-t", usable_cores()]
    text, matrix = calibration / "text.txt", folder / "imatrix.gguf"
    _run(program, "-m", full, "-f", text, "-o", matrix, *options)


def llama_quantize(
    program: Path, full: Path, quant: str, matrix: Path | None, folder: Path
) -> None:
    """`quant` may end in a type for the embedding and the head, as in `Q4_K_M:Q5_1`."""
    options = ["--imatrix", matrix] if matrix else []
    quant, _, outer = quant.partition(":")
    options += ["--token-embedding-type", outer, "--output-tensor-type", outer] if outer else []
    _run(program, *options, full, folder / "model.gguf", quant, usable_cores())


def nncf_int4(full: Path, calibration: Path, methods: tuple[str, ...], folder: Path) -> None:
    """`methods` are switches of `compress_weights`, such as `awq`."""
    import nncf
    import openvino

    windows = np.array(json.loads((calibration / "windows.json").read_text(encoding="utf-8")))
    inputs = [
        {
            "input_ids": window[None],
            "attention_mask": np.ones_like(window)[None],
            "position_ids": np.arange(len(window))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        for window in windows
    ]
    data = {"dataset": nncf.Dataset(inputs), "subset_size": len(inputs)} if methods else {}
    model = nncf.compress_weights(
        openvino.Core().read_model(full / "openvino_model.xml"),
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        group_size=64,
        ratio=1.0,
        **dict.fromkeys(methods, True),
        **data,
    )
    shutil.copytree(
        full, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("openvino_model.*")
    )
    openvino.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)


def auto_round(source: Path, calibration: Path, folder: Path) -> None:
    """Intel's tuned rounding, with its default settings, as a Q4_0 file."""
    import torch
    from auto_round import AutoRound

    windows = torch.tensor(json.loads((calibration / "windows.json").read_text(encoding="utf-8")))
    data = {"dataset": list(windows[:, None]), "nsamples": len(windows), "seqlen": windows.shape[1]}
    tuner = AutoRound(str(source), scheme="GGUF:Q4_0", **data)
    tuner.quantize_and_save(str(folder), format="gguf:q4_0")
    next(folder.rglob("*.gguf")).rename(folder / "model.gguf")
