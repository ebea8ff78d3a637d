"""Whether a converter, used as its own docs say, can convert a model that modelkiln stopped."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from modelkiln.formats.gguf.toolchain import converter_folder
from modelkiln.stages.transformers_versions import module_paths
from modelkiln_serve.common.telemetry import TELEMETRY_OFF


def python(version, *arguments):
    """Runs Python with that version of transformers."""
    paths = [*map(str, module_paths(version)), *sys.path]
    environment = os.environ | TELEMETRY_OFF | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def converts(format, source, version):
    with tempfile.TemporaryDirectory() as output:
        if format == "gguf":
            script = converter_folder() / "convert_hf_to_gguf.py"
            arguments = script, source, "--outfile", Path(output) / "model.gguf"
        else:
            arguments = "-m", "optimum.commands.optimum_cli", "export", "openvino", "-m", source
            arguments += "--task", "text-generation-with-past", output
        return python(version, *arguments).returncode == 0
