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
