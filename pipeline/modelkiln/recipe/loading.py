"""Builds one `Recipe` from a recipe file, a Hub id or a folder, and the command line's flags."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modelkiln.recipe.document import MAX_DEPTH, MAX_RECIPE_BYTES, Document, clean_key
from modelkiln.recipe.errors import KeyPath, explain
from modelkiln.recipe.formats import format_of_quant
from modelkiln.recipe.keys import DEFAULT_FORMAT
from modelkiln.recipe.model import Recipe, is_inline_template
from modelkiln_serve.common.documents import read_text
from modelkiln_serve.common.errors import InputError

RECIPE_SUFFIXES = (".yaml", ".yml")
_WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".bin", ".xml")
_BOOLEAN_WORDS = ("true", "false", "yes", "no", "on", "off")
_TARGET_FLAGS = ("format", "device", "effort")
_LOOK_LIKE_PATHS = (".", "/", "~", "\\")


@dataclass(frozen=True)
class Overrides:
    """The command line's flags, which override the recipe."""

    format: str | None = None
    quant: str | Sequence[str] | None = None
    """One quant or several, as a list or with commas. Each makes a target."""
    device: str | None = None
    effort: str | None = None
    name: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Any recipe key by its dotted path."""


def load_recipe(source: str | Path, overrides: Overrides | None = None) -> Recipe:
    text = str(source).strip()
    path, document = Path(text).expanduser(), None
    if path.suffix.lower() in _WEIGHT_SUFFIXES and path.is_file():
        raise InputError(
            f"{path} is a weights file. To export, name the model's folder; to check a finished "
            "model, use `modelkiln validate`"
        )
    if path.is_file() or (path.suffix.lower() in RECIPE_SUFFIXES and not path.is_dir()):
        document = Document(read_text(path, MAX_RECIPE_BYTES), str(path))
        if not isinstance(document.data, dict):
            raise InputError(f"{path}:1: a recipe is a mapping with at least `source: MODEL`")
        # The copy undoes YAML aliases, so that an override changes one place only.
        data = _without_blanks(document.data)
        _anchor_paths(data, path.absolute().parent)
    else:
        data = {"source": text}
    overridden = _override(data, overrides or Overrides())

    def place(key: KeyPath) -> str:
        flagged = any(key[: len(path)] == path or path[: len(key)] == key for path in overridden)
        return document.place(key) if document and not flagged else "command line"

    try:
        recipe = Recipe.model_validate(data)
    except ValidationError as error:
        raise InputError(explain(error, Recipe, place)) from error
    return recipe.as_list_of_quants() if overrides and len(_quants(overrides.quant)) > 1 else recipe


def recipe_schema() -> str:
    return json.dumps(Recipe.model_json_schema(), indent=2) + "\n"


def _without_blanks(value: Any) -> Any:
    """Returns a deep copy in which sections with no value are unset.

    A section has no value when the lines under it are commented out.
    """
    if isinstance(value, dict):
        known = {"source", "name", "targets", "serve", "gates", "publish", "stop_tokens", "keep"}
        kept = {k: v for k, v in value.items() if v is not None or k not in known}
        return {key: _without_blanks(item) for key, item in kept.items()}
    return [_without_blanks(item) for item in value] if isinstance(value, list) else value


def _anchor_paths(data: dict[str, Any], folder: Path) -> None:
    """Resolves a recipe's relative paths against its folder, in place.

    Flags are applied later, so their paths stay relative to the working directory.
    """

    def anchored(path: Any) -> Any:
        return str(folder / Path(path).expanduser()) if isinstance(path, str) else path

    source = data.get("source")
    places = (
        [(source, "model"), (source, "adapter")] if isinstance(source, dict) else [(data, "source")]
    )
    for holder, key in places:
        if isinstance(model := holder.get(key), str) and model and "://" not in model:
            is_path = model.startswith(_LOOK_LIKE_PATHS) or Path(anchored(model)).is_dir()
            holder[key] = anchored(model) if is_path else model
    if isinstance(template := data.get("chat_template"), str) and not is_inline_template(template):
        data["chat_template"] = anchored(template)
    for section in (data, *_targets(data)):
        if isinstance(gates := section.get("gates"), dict):
            gates |= {key: anchored(gates[key]) for key in ("text", "cases") if gates.get(key)}
            if names := gates.get("benchmarks"):
                names = names if isinstance(names, list) else [names]
                gates["benchmarks"] = [anchored(n) if is_task_file(n, folder) else n for n in names]
    for target in _targets(data):
        if isinstance(calibration := target.get("calibration"), dict) and calibration.get("text"):
            calibration["text"] = anchored(calibration["text"])
        for key in ("imatrix", "save_imatrix"):
            if target.get(key) and str(target[key]).lower() not in _BOOLEAN_WORDS:
                target[key] = anchored(target[key])
    if destinations := data.get("publish"):
        listed = destinations if isinstance(destinations, list) else [destinations]
        data["publish"] = [d if "://" in str(d) else anchored(d) for d in listed]


def is_task_file(name: Any, folder: Path) -> bool:
    """Tells a benchmark's file or folder from the name of one of the harness's own tasks."""
    if not isinstance(name, str) or not name:
        return False
    return Path(name).name != name or name.endswith(".yaml") or (folder / name).exists()


def _targets(data: dict[str, Any]) -> list[dict[str, Any]]:
    targets = data.get("targets", [])
    return [t for t in (targets if isinstance(targets, list) else [targets]) if isinstance(t, dict)]


def _override(data: dict[str, Any], overrides: Overrides) -> list[KeyPath]:
    """Applies the flags, and returns the keys that they set."""
    settings = dict(overrides.settings)
    if overrides.name is not None and settings.setdefault("name", overrides.name) != overrides.name:
        raise InputError("--name and --set name= differ; give one of them")
    # Apply `--set targets=` first, or it would undo what the other flags do to the targets.
    flagged = [_assign(data, "targets", settings.pop("targets"))] if "targets" in settings else []
    if isinstance(data.setdefault("targets", [{}]), dict):
        data["targets"] = [data["targets"]]
    if (quants := _quants(overrides.quant)) or overrides.format:
        written = _targets(data)
        made = [t for q in quants or [""] for t in _targets_for(written, overrides.format, q)]
        if made != data["targets"]:
            data["targets"] = made
            flagged.append(("targets",))
    flags = {
        f"targets.{index}.{key}": value
        for index in range(len(_targets(data)))
        for key in _TARGET_FLAGS
        if (value := getattr(overrides, key)) is not None
    }
    flagged += [_assign(data, key, value) for key, value in flags.items()]
    assigned = [_assign(data, key, value) for key, value in settings.items()]
    for earlier, later in combinations(assigned, 2):
        if earlier[: len(later)] == later:
            lost, whole = (".".join(map(str, path)) for path in (earlier, later))
            raise InputError(f"--set {whole} replaces --set {lost}; give it before that one")
    if any(path[0] == "targets" for path in assigned):
        _refuse_undone_flags(_targets(data), overrides)
    return flagged + assigned


def _refuse_undone_flags(targets: list[dict[str, Any]], overrides: Overrides) -> None:
    """Raises for a flag that `--set` has replaced in every target."""
    asked = [(key, getattr(overrides, key)) for key in _TARGET_FLAGS]
    for key, value in asked + [("quant", quant) for quant in _quants(overrides.quant)]:
        left = {str(target.get(key)).strip().lower() for target in targets}
        if value and value.strip().lower() not in left:
            raise InputError(f"--set replaces --{key} {value} in every target; give one of them")


def _quants(given: str | Sequence[str] | None) -> list[str]:
    words = (given if isinstance(given, str) else ",".join(given or [])).split(",")
    return list({word.strip().lower(): word.strip() for word in words if word.strip()}.values())


def _targets_for(
    written: list[dict[str, Any]], format: str | None, quant: str
) -> list[dict[str, Any]]:
    """Returns the targets that `--format` and one `--quant` select, with that quant set.

    They are the recipe's targets of that format, or a new target if it has none.
    """
    if wanted := format or format_of_quant(quant):
        written = [t for t in written if _format(t) == wanted.strip().lower()]
        written = written or [{"format": wanted}]
    if not quant:
        return written
    # A target that was written for this quant wins over another that would get its variant.
    own = [t for t in written if str(t.get("quant")).lower() == quant.lower()]
    kept = (t for t in written if t in own or _variant(t) not in map(_variant, own))
    # `auto` and `ladder` do not imply the format that a target's own quant did.
    made = [
        deepcopy(t) | {"quant": quant} | ({} if wanted else {"format": _format(t)}) for t in kept
    ]
    return [target for index, target in enumerate(made) if target not in made[:index]]


def _variant(target: dict[str, Any]) -> str:
    """Returns what tells apart targets with the same quant: the variant, or else the device."""
    return str(target.get("variant") or target.get("device", "CPU")).lower()


def _format(target: dict[str, Any]) -> str:
    named = target.get("format") or format_of_quant(str(target.get("quant", "")))
    return str(named or DEFAULT_FORMAT).lower()


def set_value(dotted: str, value: Any) -> Any:
    """Reads the value of a `--set` as YAML, if it is written as a list or a mapping."""
    is_nested = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    if is_nested and "template" not in dotted:
        return Document(value, f"--set {dotted}").data
    return value


def _assign(data: dict[str, Any], dotted: str, value: Any) -> KeyPath:
    value = set_value(dotted, value)
    path: KeyPath = tuple(int(k) if k.isdecimal() else k for k in map(clean_key, dotted.split(".")))
    if len(path) > MAX_DEPTH:
        raise InputError(f"--set {dotted[:60]}: deeper than the limit of {MAX_DEPTH} levels")
    if path[0] == "source" and len(path) > 1 and isinstance(data.get("source"), str):
        data["source"] = {"model": data["source"]}
    holder: Any = data
    for depth, step in enumerate(path):
        parent = ".".join(map(str, path[:depth]))
        if isinstance(holder, list):
            if not isinstance(step, int) or step > len(holder):
                raise InputError(f"--set {dotted}: {parent} takes an index from 0 to {len(holder)}")
            holder.extend([{}] * (step == len(holder)))
        elif not isinstance(holder, dict):
            raise InputError(f"--set {dotted}: {parent} has no keys")
        if depth == len(path) - 1:
            holder[step] = value
        elif isinstance(holder, dict):
            holder = holder.setdefault(step, [] if isinstance(path[depth + 1], int) else {})
        else:
            holder = holder[step]
    return path
