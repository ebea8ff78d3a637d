"""Copies a model's config, tokenizer and card, and applies the recipe's overrides to them."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from modelkiln.repository.artifact import LICENCE_FILE
from modelkiln.source.origin import Origin
from modelkiln.source.weight_files import refuse_lfs_pointer
from modelkiln_serve.common.documents import read_optional_json, read_text

STOP_TOKENS_FILE = "stop_tokens.json"
MAX_SMALL_FILE_BYTES = 256 * 2**20

_TEMPLATE_FILE = "chat_template.jinja"
_VOCABULARY_FILE = re.compile(
    r"(tokenizer|vocab|added_tokens|special_tokens_map)\.json|(vocab|merges)\.txt"
    r"|[\w.-]+\.(model|tiktoken)"
)
_OTHER_FILE = re.compile(
    r"(config|chat_template|modules|(generation|tokenizer|sentence_bert|\w*processor)_config)\.json"
    r"|config_sentence_transformers\.json|\d+_(Pooling|LogitScore|Normalize|Dropout)/config\.json"
    r"|\d+_Dense/(config\.json|model\.safetensors|pytorch_model\.bin)"
    r"|README\.md|(additional_chat_templates/\w+|chat_template)\.jinja"
)


def link(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.symlink_to(source.resolve())
    except OSError:  # Windows lets only administrators make symbolic links.
        shutil.copyfile(source, destination)


def copy_small_files(origin: Origin, folder: Path, trust_remote_code: bool) -> None:
    """Copies a model's config, tokenizer, card and licence into `folder`.

    They overwrite what is there, so an adapter's files, copied second, win over its base's.
    """
    kinds = [_VOCABULARY_FILE, _OTHER_FILE, LICENCE_FILE]
    kinds += [re.compile(r"\w+\.py")] * trust_remote_code
    names = [name for name in origin.files if any(kind.fullmatch(name) for kind in kinds)]
    earlier_template = read_optional_json(folder / "tokenizer_config.json").get("chat_template")
    if "tokenizer.json" in names:
        # Two vocabularies must not be mixed; a SentencePiece model is never rewritten, so it stays.
        for file in folder.glob("*"):
            if _VOCABULARY_FILE.fullmatch(file.name) and file.suffix != ".model":
                file.unlink()
    for name, path in zip(names, origin.fetch(names), strict=True):
        refuse_lfs_pointer(path)
        if name in ("README.md", "config.json") and (folder / name).exists():
            continue  # The base's card tells its task, and its config fits its weights.
        if LICENCE_FILE.fullmatch(name) and (folder / name).exists():
            if (folder / name).read_bytes() == path.read_bytes():
                continue
            name = f"{Path(name).stem}-adapter{Path(name).suffix}"  # Both licences apply.
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).unlink(missing_ok=True)
        if name.endswith((".json", ".jinja")):
            # Libraries choke on a BOM, and a template would copy CRLF into every prompt.
            (folder / name).write_bytes(read_text(path, MAX_SMALL_FILE_BYTES).encode())
        else:
            link(path, folder / name)
    # Only processors read chat_template.json; tokenizers read the .jinja.
    legacy = folder / "chat_template.json"
    template = read_optional_json(legacy).get("chat_template")
    legacy.unlink(missing_ok=True)
    if _TEMPLATE_FILE in names:
        return
    own = read_optional_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, str):
        override_template(folder, template)
    elif own and "tokenizer_config.json" in names:
        # A base's template files would win over the one that its adapter was trained on.
        (folder / _TEMPLATE_FILE).unlink(missing_ok=True)
    elif earlier_template:
        update_json(folder / "tokenizer_config.json", chat_template=earlier_template)


def write_json(path: Path, document: object) -> None:
    path.write_bytes(json.dumps(document, indent=2).encode())


def update_json(path: Path, **values: object) -> None:
    write_json(path, read_optional_json(path) | values)


def linked_copy(folder: Path, parent: Path, documents: Mapping[str, object]) -> Path:
    """Returns a linked copy of `folder` under `parent`, with these JSON files replaced."""
    copy = parent / folder.name
    for file in filter(Path.is_file, folder.rglob("*")):
        if (name := file.relative_to(folder).as_posix()) not in documents:
            link(file, copy / name)
    for name, document in documents.items():
        write_json(copy / name, document)
    return copy


def override_template(folder: Path, template: str) -> None:
    """Sets the chat template in both of its files, since converters differ in which they prefer."""
    (folder / _TEMPLATE_FILE).write_bytes(template.encode())
    update_json(folder / "tokenizer_config.json", chat_template=template)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)


def override_stop_tokens(folder: Path, tokens: list[str]) -> None:
    update_json(folder / STOP_TOKENS_FILE, tokens=tokens)
