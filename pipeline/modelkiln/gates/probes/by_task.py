"""Sends a server the smoke requests that suit a model's task."""

from modelkiln.common.findings import Findings
from modelkiln.gates.probes.client import ProbeError, Server
from modelkiln.gates.probes.encoder import probe_encoder
from modelkiln.gates.probes.expectations import Expectations
from modelkiln.gates.probes.text import TextProbes
from modelkiln.gates.probes.vision import probe_vision
from modelkiln_serve.model.task import TASKS


def probe_server(server: Server, expected: Expectations, findings: Findings) -> None:
    task = TASKS[expected.task]
    try:
        if task.is_encoder:
            probe_encoder(server, expected, findings)
            return
        probes = TextProbes(server, expected, findings)
        # The replies up to a failure are worth showing too.
        findings.figures["samples"] = probes.samples
        probes.run()
        if "image" in task.inputs:
            findings.figures["samples"] = probes.samples + probe_vision(server, expected, findings)
    except ProbeError as error:
        findings.fail(f"{error}{server.exit_details()}")
