"""Small chat templates, one for each way to write a call."""

from modelkiln_serve.chat.dialect import dialect_of
from modelkiln_serve.chat.reply import Expectation
from modelkiln_serve.engines.base import ChatFormat


def _with_calls(each, before="", between="", after=""):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{before}{{% for call in m.tool_calls %}}"
        f"{{% set f = call.function %}}{each}{{% if not loop.last %}}{between}{{% endif %}}"
        f"{{% endfor %}}{after}{{% endif %}}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


_PAIRS = "{% for key, value in f.arguments.items() %}"
HERMES = _with_calls("<tool_call>\n{{ f | tojson }}\n</tool_call>")
MISTRAL = _with_calls("{{ f | tojson }}", "[TOOL_CALLS][", ", ", "]")
NAMED = _with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
LLAMA3 = _with_calls("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}", between=";")
LLAMA3 += "{# ipython #}"
XML = _with_calls(
    "<tool_call>\n<function={{ f.name }}>\n" + _PAIRS + "<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
PYTHON = _with_calls(
    "{{ f.name }}(" + _PAIRS + "{{ key }}={{ value | tojson }}{{ ', ' * (not loop.last) }}"
    "{% endfor %})",
    *("<|call|>[", ", ", "]"),
)
UNKNOWN = _with_calls('<tool_call><invoke name="{{ f.name }}"></invoke></tool_call>')
HARMONY = _with_calls(
    "<|channel|>commentary to=functions.{{ f.name }} json<|message|>"
    "{{ f.arguments | tojson }}<|end|>"
)
THINKS = "{# </think> #}"
OPENS = HERMES + "{{ '<think>' * add_generation_prompt }}"


def expectation(template):
    dialect = dialect_of(ChatFormat(template), with_tools=True)
    return Expectation(dialect.text_form, call_form=dialect.tool_use.form)
