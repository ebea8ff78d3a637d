"""The model card: an artifact's README.md, made from its manifest."""

from serve.manifest import Manifest


def render_card(manifest: Manifest) -> str:
    lines = [f"# {manifest.served_name}", "", "| Gate | Result | Detail |", "|---|---|---|"]
    for gate in manifest.gates:
        detail = " ".join([gate.message, *(f"Warning: {text}" for text in gate.warnings)])
        lines.append(f"| {gate.gate} | {gate.status} | {' '.join(detail.split())} |")
    return "\n".join(lines) + "\n"
