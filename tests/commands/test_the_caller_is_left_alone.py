"""Importing and calling modelkiln changes nothing of the calling program's own."""

import os
import subprocess
import sys

import pytest

from modelkiln_serve.common.telemetry import TELEMETRY_OFF

CALLER = """
import logging, os, pkgutil, signal, sys, threading, importlib
import PIL.Image, huggingface_hub as hub, huggingface_hub.utils._http

NAMES = ["", "huggingface_hub", "huggingface_hub.utils._http", "uvicorn.error", "modelkiln.serve"]

def state():
    loggers = map(logging.getLogger, NAMES)
    settings = [(x.level, list(x.handlers), list(x.filters), x.propagate) for x in loggers]
    return dict(os.environ), settings, PIL.Image.MAX_IMAGE_PIXELS, hub.get_session().timeout

before = state()
import modelkiln, modelkiln.destinations.hub, modelkiln_serve.engines.pixels
source, out = sys.argv[1:]
modelkiln.export(source, quant="int8", out=out)
modelkiln.publish(out, out + "-copy")
threading.Timer(3, signal.raise_signal, [signal.SIGTERM]).start()
modelkiln.serve(out, port=0)
assert state() == before, [pair for pair in zip(before, state()) if pair[0] != pair[1]]
assert not {"torch", "transformers", "openvino", "llama_cpp"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_environment_loggers_and_limits_stay(tiny_source, tiny_repository, tmp_path):
    for name in ("serve.py", "pipeline.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    environment = {name: value for name, value in os.environ.items() if name not in TELEMETRY_OFF}
    command = [sys.executable, "-c", CALLER, tiny_source, tmp_path / "models"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
