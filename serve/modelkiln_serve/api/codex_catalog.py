"""Describes the served models as Codex CLI's model catalog, from which it learns their context.

Codex summarizes its history by its own count of tokens, never because of an overflow, and takes
a model that it does not know to have a context of 272,000.
"""

from modelkiln_serve.api.reply import Json
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.model.task import TASKS

# Codex refuses an entry without instructions, and uses these in the place of its own.
_INSTRUCTIONS = """\
You are a coding agent. You work in the user's folder, through the tools that you are given.

- Read the files that matter before you change them, and follow any AGENTS.md.
- Keep going until the task is done, and change only what it needs.
- Your context is short, so search and read parts of files rather than print them whole.
- Leave changes that you did not make as they are. Do not commit, delete the user's data or run \
anything else that cannot be undone, unless the user asks for it.
- Check your work with the project's own tests, where it has some.
- End with a short account of what you changed, what you checked, and what is left.
"""
# Codex summarizes at this share of the context. The rest holds the next results and the summary.
_SHARE_BEFORE_SUMMARY = 2 / 3
# What Codex keeps of a tool's result for a model that it does not know.
_RESULT_BYTES = 10_000


def codex_catalog(specs: dict[str, ModelSpec]) -> list[Json]:
    """Returns an entry for each name of a model that generates text."""
    return [_entry(name, spec) for name, spec in specs.items() if not TASKS[spec.task].is_encoder]


def _entry(name: str, spec: ModelSpec) -> Json:
    context = spec.serving.context
    return {
        "slug": name,
        "display_name": name,
        "visibility": "list",
        "supported_in_api": True,
        "priority": 0,
        "base_instructions": _INSTRUCTIONS,
        "context_window": context,
        "max_context_window": context,
        "auto_compact_token_limit": int(context * _SHARE_BEFORE_SUMMARY),
        "truncation_policy": {"mode": "bytes", "limit": _RESULT_BYTES},
        "shell_type": "default",
        "supported_reasoning_levels": [],
        "support_verbosity": False,
        "experimental_supported_tools": [],
    }
