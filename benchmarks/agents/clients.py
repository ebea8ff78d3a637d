"""How each client is pointed at the server, and the names of its tools."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.agents.server import KEY, NAME, PORT

URL = f"http://127.0.0.1:{PORT}"

_CODEX_CONFIG = f"""model = "{NAME}"
model_provider = "modelkiln"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[model_providers.modelkiln]
name = "modelkiln"
base_url = "{URL}/v1"
model_catalog_url = "{URL}/v1/models"
env_key = "MODELKILN_API_KEY"
"""


class Client(NamedTuple):
    first_turn: list[str]
    later_turn: list[str]
    environment: dict[str, str]
    files: dict[str, str]
    """Of its home folder."""
    read_text: Callable[[Path], str]
    read_image: Callable[[Path], str]
    attach: Callable[[Path], list[str]]
    """The arguments of a turn in which the user sends that file."""
    indirect: tuple[str, str]
    """A call of a tool in a namespace, or one that loads a tool; and what the next prompt shows."""
    pages: int
    """So many pages of digits overflow the context that its own prompt leaves."""


def _call(name: str, **arguments: str) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CLIENTS = {
    "codex": Client(
        ["exec"],
        ["exec", "resume", "--last"],
        {"MODELKILN_API_KEY": KEY},
        {".codex/config.toml": _CODEX_CONFIG},
        lambda path: _call("exec_command", cmd=f"cat {path}"),
        lambda path: _call("view_image", path=str(path)),
        lambda path: ["What is this?", "--image", str(path)],
        (_call("goals__get_goal"), '{"goal":null'),
        23,
    ),
    "claude": Client(
        ["--print"],
        ["--print", "--continue"],
        {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": NAME}
        | {"ANTHROPIC_DEFAULT_HAIKU_MODEL": NAME, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        | {"DISABLE_TELEMETRY": "1", "DISABLE_ERROR_REPORTING": "1", "DISABLE_AUTOUPDATER": "1"},
        {},
        lambda path: _call("Read", file_path=str(path)),
        lambda path: _call("Read", file_path=str(path)),
        lambda path: [f"What is @{path.name} ?"],
        (_call("ToolSearch", query="select:WebFetch"), '"name": "WebFetch"'),
        19,
    ),
}
