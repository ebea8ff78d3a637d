from modelkiln.cases.model import Answer, Case
from modelkiln.common.progress import SILENT
from modelkiln.gates.cases import judged
from modelkiln.stages.run import start_run

SCHEMA = {"type": "object", "required": ["a"]}
CALL = {"tool_call": {"name": "get", "arguments": {"id": 7}}}


def calling(name, arguments):
    return {"calls": [{"name": name, "arguments": arguments}]}


# An expectation, an answer, and words of the fault.
TABLE = [
    ({"answer": "Paris."}, {"text": "It is PARIS, of course"}, None),
    ({"answer": "no"}, {"text": "I do not know."}, "lacks 'no'"),
    ({"answer": "北京"}, {"text": "首都是北京市"}, None),
    ({"answer": "1250.5"}, {"text": "$1,250.50 for 2 nights"}, None),
    ({"answer": "A"}, {"text": "B, since a dog barks."}, "lacks 'A'"),
    ({"answer": "B"}, {"text": "B, since a dog barks."}, None),
    ({"answer": "No"}, {"text": "Yes, no doubt."}, "lacks 'No'"),
    ({"answer": 2}, {"text": "8 / 2 - 2 = 6"}, "lacks '2'"),
    ({"answer": 47}, {"text": "147 or 47.5"}, "lacks '47'"),
    ({"number": 1250}, {"text": "1000 + 250 = **1,250**."}, None),
    ({"number": 0}, {"text": "5-5 is 0"}, None),
    ({"number": -0.5}, {"text": "It is \u2212.5"}, None),
    ({"number": 5}, {"text": "pages 3-5"}, None),
    ({"number": 5}, {"text": "5, or 6"}, "last number is 6"),
    ({"number": 5}, {"text": "five"}, "no number"),
    ({"no_tool_call": True}, {"text": "Hello."}, None),
    ({"no_tool_call": True}, calling("get", "{}"), "it calls get"),
    ({"no_tool_call": True, "answer": "cold"}, {"text": '<tool_call>\n{"cold"'}, "malformed"),
    ({"no_tool_call": True}, {"text": "Let me see.\n[TOOL_CALLS]put[ARGS]{}"}, "malformed"),
    ({"no_tool_call": True}, {"text": "<b>No tool call</b> has a <tool_call> tag here."}, None),
    ({"equals": "Yes"}, {"text": " Yes\n"}, None),
    ({"equals": "Yes"}, {"text": "Yes."}, "another"),
    ({"contains": ["47 days", "café"]}, {"text": "47\u00a0DAYS, cafe\u0301"}, None),
    ({"contains": ["47", "48"]}, {"text": "47", "cut": True}, "lacks '48' (cut at"),
    ({"not_contains": "sorry"}, {"text": "Here."}, None),
    ({"not_contains": "sorry"}, {"text": "Sorry."}, "has 'sorry'"),
    ({"not_contains": "sorry"}, {"cut": True}, "raise max_tokens"),
    ({"not_contains": "sorry"}, {"refusal": "too long"}, "too long"),
    ({"regex": r"^\d+$"}, {"text": "47\n"}, None),
    ({"regex": r"^\d+$", "contains": "47"}, {"text": "47 days"}, "does not match"),
    ({"regex": "^(a+)+$"}, {"text": "a" * 64 + "!"}, "simplify"),
    ({"json_schema": {"pattern": "^(a+)+$"}}, {"text": f'"{"a" * 64}!"'}, "simplify"),
    ({"json_schema": SCHEMA}, {"text": '{"a": 1}'}, None),
    ({"json_schema": SCHEMA}, {"text": '{"b": 1}'}, "'a' is a required"),
    ({"json_schema": {}}, {"text": "a"}, "not JSON"),
    ({"json_schema": {"$ref": "#"}}, {"text": "1"}, "circle"),
    (CALL, calling("get", '{"id": 7, "more": []}'), None),
    (CALL, calling("get", '{"id": "7"}'), "other arguments"),
    (CALL, calling("put", '{"id": 7}'), "does not call get"),
    ({"top": 0}, {"scores": [0.9, 0.1]}, None),
    ({"nearest": "b"}, {"scores": [0.9, 0.1]}, "document 0 comes before 1"),
]


def test_each_expectation_passes_and_fails_and_none_hangs():
    common = {"prompt": "?", "documents": ["a", "b"], "tools": [{"function": {"name": "get"}}]}
    cases = [Case(**common, expect=expect) for expect, _, _ in TABLE]
    with start_run(SILENT) as run:
        results = judged(cases, [Answer(**answer) for _, answer, _ in TABLE], run)
    for result, (expect, _, words) in zip(results, TABLE, strict=True):
        assert words in (result.fault or "") if words else not result.fault, (expect, result.fault)
