"""Which of modelkiln's own code a stage's result depends on, found by following imports.

An upgrade then discards only the results that it could change. Comments and docstrings change none.
"""

import ast
import hashlib
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from modelkiln.common.packages import PACKAGE_FOLDERS
from modelkiln.stages.cache.entries import cached_file

# Importing these changes no result: they report, size a server, run jobs or judge cases and tasks.
_NO_EFFECT = (
    *(
        "modelkiln.reports",
        "modelkiln.common.progress",
        "modelkiln.common.retry",
        "modelkiln.stages.run",
    ),
    *("modelkiln.stages.cache", "modelkiln.stages.children"),
    *("modelkiln.cases", "modelkiln.source.answer_cases", "modelkiln.common.devices"),
    *("modelkiln.tasks", "modelkiln.source.answer_tasks", "modelkiln.source.answer_benchmarks"),
    *("modelkiln_serve.engines.memory", "modelkiln_serve.engines.list_devices"),
    "modelkiln_serve.engines.require_library",
    # A stand-in's tokens depend on its runtime, which is in the key, but not on our scheduling.
    *("modelkiln_serve.catalog", "modelkiln_serve.engines.load_engine"),
)
_DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".jinja")


class _Module(NamedTuple):
    digest: str
    imports: list[str]
    """Dotted names, of modules or of something in one."""


@cache
def _files() -> dict[str, Path]:
    """Returns our source and data files, keyed by paths that start with the package's name."""
    return {
        file.relative_to(package.parent).as_posix(): file
        for package in PACKAGE_FOLDERS
        for file in sorted(package.rglob("*.*"))
        if file.suffix in (".py", *_DATA_SUFFIXES)
    }


@cache
def all_code() -> str:
    digest = hashlib.sha256()
    for name, file in _files().items():
        digest.update(name.encode() + file.read_bytes())
    return digest.hexdigest()


def _imports(tree: ast.Module) -> Iterator[str]:
    nodes = list(ast.walk(tree))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                f"{node.module}.{alias.name}" for alias in node.names if alias.name != "jobs"
            )
            if any(alias.name == "jobs" for alias in node.names):
                # A `jobs.py` lists all of a package's jobs, and only those that are called count.
                used = (n for n in nodes if isinstance(n, ast.Attribute))
                jobs = (n.attr for n in used if getattr(n.value, "id", None) == "jobs")
                yield from (f"{node.module}.{job}" for job in jobs)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("modelkiln_serve."):
            yield str(node.value)  # A module that is imported by its name.


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _read_module(file: Path) -> _Module:
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = (statement for statement in body if not _is_docstring(statement))
    digest = hashlib.sha256(ast.dump(tree).encode())
    # A module's digest includes the data files in its folder and in the folders directly below.
    for data in _files().values():
        if data.suffix != ".py" and file.parent in data.parents[:2]:
            digest.update(data.name.encode() + data.read_bytes())
    own = {name for name in _imports(tree) if name.startswith("modelkiln")}
    return _Module(digest.hexdigest(), sorted(own))


@cache
def _modules() -> dict[str, _Module]:
    def write(path: Path) -> None:
        sources = {name: file for name, file in _files().items() if file.suffix == ".py"}
        names = (name[:-3].removesuffix("/__init__").replace("/", ".") for name in sources)
        modules = zip(names, map(_read_module, sources.values()), strict=True)
        path.write_text(json.dumps(dict(modules)))

    # This is cached because parsing takes longer than all the rest of an unchanged export.
    listed = json.loads(cached_file("code.json", all_code()[:32], write).read_bytes())
    return {name: _Module(*module) for name, module in listed.items()}


def reached_from(root: str, without: str = "") -> set[str]:
    """Returns `root` and the modules that it imports transitively, not following `without`."""
    modules, reached, waiting = _modules(), {root}, [root]
    while waiting:
        for name in modules[waiting.pop()].imports:
            module = name if name in modules else name.rpartition(".")[0]
            has_effect = not any(f"{name}.".startswith(f"{part}.") for part in _NO_EFFECT)
            if has_effect and module in modules and module != without and module not in reached:
                reached.add(module)
                waiting.append(module)
    return reached


@cache
def code_of(root: str, without: str = "") -> str:
    """Returns a digest of the modules reached from `root`, or of all code if it is not ours."""
    if root not in _modules():
        return all_code()
    lines = (f"{name} {_modules()[name].digest}" for name in sorted(reached_from(root, without)))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
