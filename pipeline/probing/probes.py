"""Puts to a server the requests that suit a model's task."""

from pipeline.gates.findings import Findings
from pipeline.probing.client import ProbeError, Server
from pipeline.probing.encoder_probes import probe_encoder
from pipeline.probing.expectations import Expectations
from pipeline.probing.text_probes import TextProbes
from pipeline.probing.vision_probes import probe_vision
from serve.settings import ENCODER_TASKS


def probe_server(server: Server, expected: Expectations, findings: Findings) -> None:
    try:
        if expected.task in ENCODER_TASKS:
            probe_encoder(server, expected, findings)
        else:
            TextProbes(server, expected, findings).run()
        if expected.task == "vision":
            probe_vision(server, expected, findings)
    except ProbeError as error:
        findings.fail(f"{error}{server.aftermath()}")
