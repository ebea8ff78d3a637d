"""Puts to a server the requests that suit a model's task."""

from modelkiln.common.findings import Findings
from modelkiln.gates.probes.client import ProbeError, Server
from modelkiln.gates.probes.encoder import probe_encoder
from modelkiln.gates.probes.expectations import Expectations
from modelkiln.gates.probes.text import TextProbes
from modelkiln.gates.probes.vision import probe_vision
from modelkiln_serve.model.settings import ENCODER_TASKS


def probe_server(server: Server, expected: Expectations, findings: Findings) -> None:
    try:
        if expected.task in ENCODER_TASKS:
            probe_encoder(server, expected, findings)
        else:
            TextProbes(server, expected, findings).run()
        if expected.task == "vision":
            probe_vision(server, expected, findings)
    except ProbeError as error:
        findings.fail(f"{error}{server.exit_details()}")
