"""Writes manifests as YAML that every parser reads alike.

kubectl's parser takes an unquoted `on` for a boolean, and `1:20` for a number.
"""

import io
import re
from collections.abc import Sequence

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from modelkiln.kubernetes.manifests import Document

_PLAIN = re.compile(
    r"(?!(y|n|yes|no|on|off|true|false|null)$)(--|/)?[a-z][\w./-]*", re.I | re.ASCII
)


def _quoted(value: object) -> object:
    """Returns a deep copy with ambiguous strings quoted. In a copy, no part needs an anchor."""
    if isinstance(value, dict):
        return {key: _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_quoted, value))
    if isinstance(value, str) and not _PLAIN.fullmatch(value):
        return DoubleQuotedScalarString(value)
    return value


def to_yaml(documents: Sequence[Document], comments: Sequence[str]) -> str:
    yaml, out = YAML(), io.StringIO()
    yaml.explicit_start, yaml.allow_unicode, yaml.width = True, False, 2**16
    yaml.dump_all(map(_quoted, documents), out)
    lines = (re.sub("[^ -~]", "?", comment) for comment in comments)
    return "".join(f"# {line}\n" for line in lines) + out.getvalue()
