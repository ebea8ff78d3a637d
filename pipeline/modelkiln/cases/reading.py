"""Reads a cases file and checks that it suits the model. A bad row is refused with its line."""

import base64
import mimetypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from modelkiln.cases.keys import case_key, is_remark
from modelkiln.cases.model import Case, CaseSet, Expect
from modelkiln.cases.rows import Rows, json_rows, yaml_rows
from modelkiln.cases.spreadsheet import table_rows
from modelkiln.recipe.errors import explain
from modelkiln_serve.api.bodies import parse_body
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.openai.requests import ChatRequest
from modelkiln_serve.common.documents import read_json, read_text
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.model.settings import Task
from modelkiln_serve.model.task import TASKS

MAX_CASES = 5000
MAX_IMAGE_BYTES = 64 * 2**20
_MAX_STORED_BYTES = 256 * 2**20

_READERS: dict[str, Callable[[str, str], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows),
    **dict.fromkeys((".yaml", ".yml"), yaml_rows),
    **dict.fromkeys((".csv", ".tsv", ".txt"), table_rows),
}
_OF_REPLIES = {"answer", "number", "equals", "contains", "not_contains", "regex", "json_schema"}
_OF_TOOLS = {"tools", "tool_call", "no_tool_call"}
_OF_TEXT = _OF_REPLIES | {"prompt", "max_tokens"}
_OF_CHAT = _OF_TEXT | _OF_TOOLS | {"system", "messages", "chat_template_kwargs"}
_KEYS: dict[Task, set[str]] = {
    "completion": _OF_TEXT,
    "chat": _OF_CHAT,
    "vision": _OF_CHAT | {"images"},
    "embeddings": {"prompt", "documents", "nearest"},
    "rerank": {"prompt", "documents", "top"},
}


def read_cases(path: Path) -> list[Case]:
    if not (reader := _READERS.get(path.suffix.lower())):
        raise InputError(f"{path}: save the cases as .jsonl, .yaml or .csv (UTF-8)")
    cases, images = [], _Images(path.parent)
    for line, row in reader(read_text(path), str(path)):
        cases.append(_case(row, line, f"{path}:{line}", images))
        if len(cases) > MAX_CASES:
            raise InputError(f"{path} is over the limit of {MAX_CASES} cases")
    if not cases:
        raise InputError(f"{path} holds no case")
    return cases


def cases_for(task: Task, path: Path) -> CaseSet:
    """Reads a cases file, and refuses any case that a model with this task cannot be asked."""
    for case in (cases := read_cases(path)):
        used = {*case.model_dump(exclude_defaults=True), *case.expect.kinds}
        used |= {"images"} if _image_parts(case.messages) else set()
        if unfit := used - _KEYS[task] - {"name", "line", "expect"}:
            does = "has no chat template" if task == "completion" else TASKS[task].does
            raise InputError(
                f"{path}:{case.line}: this model {does}, so a case cannot have `{max(unfit)}`; "
                f"it takes {', '.join(sorted(_KEYS[task]))}"
            )
    return CaseSet(cases=cases)


def read_stored(file: Path) -> CaseSet:
    try:
        return CaseSet.model_validate(read_json(file, _MAX_STORED_BYTES))
    except (InputError, ValidationError) as error:
        raise GateError(f"{file} is damaged; export again") from error


class _Images:
    """Turns a cases file's image paths into data URLs, within a limit on their total size."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._room = folder, MAX_IMAGE_BYTES

    def inlined(self, url: str, place: str) -> str:
        if url.lower().startswith("data:"):
            return url
        # Unlike `Path.is_file`, `os.path.isfile` accepts any text, such as bare base64.
        if "://" in url or not os.path.isfile(file := self._folder / url):  # noqa: PTH113
            raise InputError(
                f"{place}: there is no image file {url[:80]}; save it beside the cases"
            )
        self._room -= file.stat().st_size
        if self._room < 0:
            raise InputError(f"{place}: the cases' images are over the limit of 64 MiB in all")
        kind = mimetypes.guess_type(file)[0] or "image/png"
        return f"data:{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"


def _image_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return [part for parts in contents for part in parts if part["type"] == "image_url"]


def _cleaned(mapping: dict[str, Any], place: str) -> dict[str, Any]:
    keys = list(map(case_key, mapping))
    if len(set(keys)) < len(keys):
        raise InputError(f"{place}: {max(keys, key=keys.count)} is given twice")
    pairs = zip(keys, mapping.values(), strict=True)
    return {key: value for key, value in pairs if value is not None and not is_remark(key)}


def _case(row: Any, line: int, place: str, images: _Images) -> Case:
    if not isinstance(row, dict):
        raise InputError(f"{place}: a case is a mapping with `prompt` and `expect`")
    keys = _cleaned(row, place)
    if "line" in keys:
        raise InputError(f"{place}: line: unknown key; to keep it for yourself, call it note_line")
    # An expectation may stand beside the prompt, as it does in a spreadsheet.
    beside = {key: keys.pop(key) for key in Expect.model_fields if key in keys}
    if isinstance(expect := keys.get("expect", {}), dict):
        inside = _cleaned(expect, place)
        if twice := inside.keys() & beside.keys():
            raise InputError(f"{place}: {min(twice)} is given twice")
        keys["expect"] = inside | beside
    try:
        case = Case.model_validate(keys | {"line": line})
        parse_body(ChatRequest, to_json(case.request("any", "chat")))
        case.model_dump_json()
    except ValidationError as error:
        raise InputError(explain(error, Case, lambda _: place)) from error
    except ApiError as error:
        raise InputError(f"{place}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: this case nests too deeply, or is not valid Unicode") from error
    case.images = [images.inlined(url, place) for url in case.images]
    for part in _image_parts(case.messages):
        url = part["image_url"] if isinstance(part["image_url"], str) else part["image_url"]["url"]
        part["image_url"] = {"url": images.inlined(url, place)}
    return case
