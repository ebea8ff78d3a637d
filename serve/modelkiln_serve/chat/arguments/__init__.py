"""Lists the styles in which models write a tool call's arguments. `base.py` is the contract."""

from modelkiln_serve.chat.arguments.base import Arguments
from modelkiln_serve.chat.arguments.json_object import JsonArguments
from modelkiln_serve.chat.arguments.nested_xml import NestedXmlArguments
from modelkiln_serve.chat.arguments.python import PythonArguments
from modelkiln_serve.chat.arguments.quoted import QuotedArguments
from modelkiln_serve.chat.arguments.tagged import TaggedArguments

# Tagged arguments come last: nearly any text can pass for them.
STYLES: tuple[type[Arguments], ...] = (
    JsonArguments,
    PythonArguments,
    QuotedArguments,
    NestedXmlArguments,
    TaggedArguments,
)
