"""A schema lets through what fits it, in the model's own layout, order and tokens, and no more."""

import json
import random
from fractions import Fraction

import jsonschema
import numpy as np
import pytest
import regex

from modelkiln_serve.engines import load_engine, load_tokenizer
from modelkiln_serve.engines.base import Sampling
from modelkiln_serve.engines.openvino.ebnf_numbers import number_options
from modelkiln_serve.engines.schemas import Checker
from tests.serve.harness import spec_of

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def object_of(required="", other=False, **properties):
    keys = {"properties": properties, "required": required.split(), "additionalProperties": other}
    return {"type": "object"} | keys


TRIP = object_of("city days", city=TEXT, days=WHOLE, stops={"type": "array", "items": TEXT})
ROME = {"city": 'São "Rome"\n', "days": 3, "stops": ["a", "b"]}
TREE = object_of("name", name=TEXT, children={"type": "array", "items": {"$ref": "#"}})
PAIR = {"type": "array", "prefixItems": [WHOLE, TEXT], "items": {"type": "boolean"}}
# A schema, texts that fit it, and texts that it must not give.
CASES = {
    "layouts": (
        TRIP,
        [
            *(json.dumps(ROME, indent=one, ensure_ascii=False) for one in (None, 2, 4, "\t")),
            json.dumps(ROME, separators=(",", ":")),
            ' { "city" : "", "days" : 3, "stops" : [ ] }\n',
        ],
        ["{" + "\n" * 3 + '"city": "", "days": 3}', '{"city":  "", "days": 3}', "\n\n\n{}"],
    ),
    "keys": (
        TRIP,
        ['{"stops": [], "days": 3, "city": "a"}', '{"days": 3, "city": "a"}'],
        ['{"days": 3}', '{"days": 3, "days": 3, "city": ""}', '{"days": 3, "city": "", "a": 1}'],
    ),
    "other keys": (
        object_of("id", TEXT, id=WHOLE, âge=WHOLE),
        ['{"id": 1, "idea": "a", "i": "", "x": "b"}'],
        [
            '{"id": 1, "âge": "old"}',
            '{"id": 1, "id": ""}',
            '{"id": 1, "x": 2}',
            '{"x": "", "id": 1}',
        ],
    ),
    "many keys": (
        object_of("c", **dict.fromkeys("abcdefgh", WHOLE)),
        ['{"b": 1, "c": 2, "h": 3}', '{"c": 2}'],
        ['{"b": 1}', '{"a": 1, "d": 2}', '{"c": 2,}'],
    ),
    "anything": ({"type": "object"}, ['{"a": [1.5e3, {"b": null}, true], "": "x"}', "{}"], ["[]"]),
    "recursion": (TREE, ['{"children": [{"name": "b"}], "name": "a"}'], ['{"children": [{}]}']),
    "lengths": (
        PAIR | {"minItems": 1, "maxItems": 4},
        ["[1]", '[1, "a", true, false]'],
        ["[]", "[1, 2]", '[1, "a", true, true, true]'],
    ),
    "options": (
        {
            "anyOf": [
                {"enum": ["décor", 'a"b', 7, "ab", "ac", "db"]},
                {"type": ["null", "boolean"]},
                TRIP,
            ]
        },
        ['"décor"', '"db"', r'"a\"b"', "7", "null", '{"days": 1, "city": ""}'],
        ['"e"', '"dc"', "8"],
    ),
    "bounds": (
        {"type": "array", "items": {"type": "number", "exclusiveMinimum": -0.5, "maximum": 12}},
        ["[0, 12, 12.0, 0.95, -0.499]"],
        ["[-0.5]", "[12.01]", "[13]", "[01]"],
    ),
    "strings": (
        object_of(
            code=TEXT | {"pattern": r"^(?:[A-Zα-ω]{2}|\d+)-.$"},
            part=TEXT | {"pattern": "^x(a|)"},
            short=TEXT | {"minLength": 1, "maxLength": 3},
            day=TEXT | {"format": "date"},
        ),
        [r'{"code": "Aβ-\"", "part": "x, y", "short": "é\nc", "day": "2024-02-29"}'],
        ['{"code": "A-1"}', '{"part": "ax"}', '{"short": "abcd"}', '{"day": "2024-13-01"}'],
    ),
}


def gguf_gives(spec):
    engine = load_engine(spec, 1)

    def gives(schema, wanted):
        constraint = engine.prepare(Sampling(json_schema=schema)).grammar.copy()
        for token in wanted:
            constraint.mask(logits := np.zeros(engine.tokenizer.size, np.float32))
            if logits[token] < 0:
                return False
            constraint.advance(token)
        return True

    return gives


def openvino_gives(spec):
    """Runs GenAI on a model that wants the next of the given tokens, whatever came before."""
    import openvino
    import openvino.opset13 as ops

    from modelkiln_serve.engines.openvino.generation import generation_config
    from modelkiln_serve.engines.openvino.schemas import model_inputs, pipeline_of

    tokenizer = load_tokenizer("openvino", spec.path)

    def gives(schema, wanted):
        inputs = model_inputs()
        step = ops.gather(ops.shape_of(inputs[1]), ops.constant([1]), 0)
        token = ops.gather(ops.constant([[0, *wanted]]), step, 1)
        logits = ops.one_hot(token, tokenizer.size, np.float32(9), np.float32(0), -1)
        pipeline = pipeline_of(logits, inputs, tokenizer)
        sampling = Sampling(temperature=0, json_schema=schema)
        config = generation_config(sampling, len(wanted), tokenizer.stop_ids)
        made = pipeline.generate(openvino.Tensor(np.zeros((1, 1), np.int64)), config)
        return made.tokens[0] == wanted

    return gives


@pytest.fixture(scope="module", params=["gguf", "openvino"])
def lets_through(request, tiny_repository):
    spec = spec_of(tiny_repository, request.param, "m")
    gives = {"gguf": gguf_gives, "openvino": openvino_gives}[request.param](spec)
    encode = load_tokenizer(spec.format, spec.path).encode
    return lambda schema, text: gives(schema, encode(f"{text}<|im_end|>", add_special=False))


@pytest.mark.parametrize("case", CASES)
def test_a_reply_is_kept_if_it_fits_and_only_then(lets_through, case):
    schema, fitting, others = CASES[case]
    for text in fitting:
        jsonschema.validate(json.loads(text), schema)
    assert [text for text in fitting + others if lets_through(schema, text)] == fitting


@pytest.mark.parametrize("count", [7, 64])
@pytest.mark.parametrize("other", [False, WHOLE])
@pytest.mark.parametrize("required", ["", "k2 k5"])
def test_llguidance_takes_many_keys_in_any_order_and_each_only_once(count, other, required):
    keys = [f"k{index}" for index in range(count)]
    checker = Checker.of(object_of(required, other, **dict.fromkeys(keys, WHOLE)))

    def accepts(*names):
        return checker.accepts("{" + ", ".join(f'"{name}": 1' for name in names) + "}")

    assert accepts(*reversed(keys)) and accepts("k6", "k5", "k0", "k2")
    assert not accepts("k5", "k2", "k5") and not accepts(*keys, "k0")
    assert accepts() == accepts("k5", "k0") == (not required)
    assert accepts("k5", "k2", "x") == accepts(*keys, "x") == bool(other)


def test_a_range_holds_exactly_the_numbers_within_its_bounds():
    draw = random.Random(0)

    def number():
        return f"{draw.choice((1, 30, 2000)) * draw.uniform(-1, 1):.{draw.randrange(3)}f}"

    for _ in range(40):
        low, high = sorted(float(number()) for _ in range(2))
        names = (
            draw.choice(("minimum", "exclusiveMinimum")),
            draw.choice(("maximum", "exclusiveMaximum")),
        )
        bounds = draw.sample(list(zip(names, (low, high + 2), strict=True)), draw.choice((1, 2)))
        schema = {"type": draw.choice(("integer", "number")), **dict(bounds)}
        # Without its quotes and spaces, this part of the notation is a regular expression.
        pattern = regex.compile(
            regex.sub('[" ]', "", "|".join(number_options(schema))).replace(".", r"\.")
        )
        fits = jsonschema.Draft202012Validator(schema).is_valid
        for text in [str(low), str(high + 2), *(number() for _ in range(60))]:
            is_odd = ("." in text and schema["type"] == "integer") or len(text) > 10
            if not is_odd and (Fraction(text) or text[0] != "-"):
                assert bool(pattern.fullmatch(text)) == fits(json.loads(text)), (schema, text)
