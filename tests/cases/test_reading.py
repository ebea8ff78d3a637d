import csv
import io
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from modelkiln import InputError
from modelkiln.cases.reading import MAX_CASES, cases_for, read_cases

CLEAN = 'prompt,contains\n"Refunds, how long?",47 days\nÇa coûte ?,007\n'
WANTED = [("Refunds, how long?", {"contains": ["47 days"]}), ("Ça coûte ?", {"contains": ["007"]})]
LINES = [json.dumps({"prompt": prompt, "expect": expect}) for prompt, expect in WANTED]
TOOL = {"type": "function", "function": {"name": "get", "parameters": {"maxProperties": 2}}}


def test_questions_and_answers_need_no_other_heading(saved):
    table = "Question;Answer;Number;No tool call;Tools\nCapital?;Paris\nSum?;;47.50\n"
    table += 'Hi;;;TRUE;"[{""type"": ""function"", ""function"": {""name"": ""get""}}]"'
    expected = [{"answer": "Paris"}, {"number": 47.5}, {"no_tool_call": True}]
    assert [case.expect.kinds for case in read_cases(saved("csv", table))] == expected
    for text, words in (
        ("question;number\nSum?;1,250", "number"),
        ("prompt,no_tool_call\na,yes", "tools"),
    ):
        with pytest.raises(InputError, match=rf"csv:2.*{words}"):
            read_cases(saved("csv", text))


@pytest.fixture
def saved(tmp_path):
    def save(suffix, text):
        file = tmp_path / f"cases.{suffix}"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return file

    return save


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", CLEAN),
        ("csv", f"Prompt, answer checks for week 12\n{CLEAN}"),
        ("CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("txt", "Prompt\tCONTAINS\nRefunds, how long?\t47 days\nÇa coûte ?\t007".encode("utf-16")),
        ("csv", "sep=;\nPrompt;Expect.Contains;\nRefunds, how long?;47 days;\n;;\nÇa coûte ?;007;"),
        ("csv", f'Our "best, prompt cases,\n,\n\n{CLEAN}\n,\nprompt,contains\n'),
        (
            "csv",
            ',Notes, contains , prompt\n0,new,47 days, "Refunds, how long?"\n1,,007,Ça coûte ?',
        ),
        ("jsonl", "\ufeff" + "\r\n\r\n\ufeff".join(LINES)),
        ("csv", "prompt|Must contain|Note: owner\nRefunds, how long?|47 days|Jo\nÇa coûte ?|007|"),
        ("jsonl", "\n".join(LINES).replace("prompt", "Prompt")),
        ("json", json.dumps([{"prompt": p, "notes": "x"} | e for p, e in WANTED], indent="\t")),
        (
            "yml",
            "cases:\n- Prompt: Refunds, how long?\n  expect: {contains: 47 days}\n-\n"
            "- {prompt: 'Ça coûte ?', contains: 007}\n",
        ),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(suffix, text, saved):
    cases = read_cases(saved(suffix, text))
    assert [(case.prompt, case.expect.kinds) for case in cases] == WANTED
    assert [case.id for case in cases] == [case.id for case in read_cases(saved("tsv", CLEAN))]


def test_values_stay_as_written_in_every_form(saved):
    texts = st.text(" \u00a0\ta,;'#€", min_size=1, max_size=5).filter(str.strip)

    @settings(max_examples=60, derandomize=True, database=None, deadline=None)
    @given(st.fixed_dictionaries(dict.fromkeys(("prompt", "regex", "equals"), texts)))
    @example({"prompt": " def f():\n    ", "regex": "^No ", "equals": "12\u00a0€"})
    def check(written):
        csv.writer(table := io.StringIO()).writerows([written, written.values()])
        quoted = (f"{key}: {json.dumps(text, ensure_ascii=False)}" for key, text in written.items())
        forms = {"csv": table.getvalue(), "jsonl": json.dumps(written)}
        for suffix, text in (forms | {"yaml": "- " + "\n  ".join(quoted)}).items():
            (case,) = read_cases(saved(suffix, text))
            assert {"prompt": case.prompt} | case.expect.kinds == written

    check()


def test_columns_as_people_name_them_are_used(saved):
    text = "System prompt,prompt,regex,Must not contain\nBe brief.,Hi,.,sorry\n"
    (case,) = read_cases(saved("csv", text))
    assert (case.system, case.expect.not_contains) == ("Be brief.", ["sorry"])


def test_json_inside_yaml_keeps_its_keys_and_types(saved):
    text = """
- prompt: no
  tools: [{type: function, function: {name: get, parameters: {maxProperties: 2}}}]
  expect: {tool_call: {name: get, arguments: {orderId: 7, code: "7", paid: True}}}
"""
    (case,) = read_cases(saved("yaml", text))
    assert (case.prompt, case.tools) == ("no", [TOOL])
    assert case.expect.tool_call.arguments == {"orderId": 7, "code": "7", "paid": True}


def test_a_spreadsheet_holds_documents_one_a_line_or_one_a_column(saved):
    text = 'query,documents,document,top\nbread,"Rain.\nDough.",7,Dough.\ntrain,Rain.,Rails.,0'
    first, second = cases_for("rerank", saved("csv", text)).cases
    assert (first.documents, first.expect.top) == (["Rain.", "Dough.", "7"], 1)
    assert (second.line, second.expect.top) == (4, 0)


def row(**keys):
    return f"{LINES[0]}\n\n{json.dumps({'prompt': 'a', 'contains': 'b'} | keys)}"


@pytest.mark.parametrize(
    ("suffix", "text", "words"),
    [
        ("csv", "prompt,contains\na,b\nRefunds, how long?,47", ":3: cell 3, '47', has no heading"),
        ("csv", 'prompt,contains\n"a\nb",c\nd,', ":4: .*nothing is expected"),
        ("csv", 'prompt,contains\na,b\nc,"d\ne,f', ":3: not valid CSV"),
        ("csv", "Title\nprompt,equals,contians\na,b,c", ":2: .*did you mean 'contains'"),
        ("csv", "prompt,notes\na,b", ":1: no column says what to expect"),
        ("csv", "prompt,regex,Banned,Tone\na,b,c,d", ":1: unknown column 'Banned' and 'Tone'"),
        ("csv", "prompt,contains,,regex\na,b,c,d", ":2: cell 3, 'c', has no heading"),
        ("csv", 'prompt,not_contains\na, "b"', ":2: the quotes .* follow a space"),
        ("jsonl", f"{LINES[0]}\n# ours", ":2: not valid JSON"),
        ("jsonl", row(line="7"), ":3: line: unknown key"),
        ("json", f"[\n{LINES[0]},\n{LINES[1]}\n{LINES[1]}]", ":4: not valid JSON"),
        ("json", f"[\n{LINES[0]},\n\n7\n]", ":4: a case is a mapping"),
        ("yaml", "- prompt: a\n  regex: b\n  not_contains: null", ":3: .*put it in quotes"),
        ("csv", "prompt,regex,regex\na,b,c", ":1: .*twice"),
        ("csv", "topic,contains\na,b", ":1: found no header"),
        ("csv", "prompt,contains\n", "holds no case"),
        ("xlsx", "PK", "save the cases as"),
        ("jsonl", row()[:-3] + f"\n{LINES[1]}", ":3: not valid JSON"),
        ("jsonl", '{"prompt": "a", "contains": "b", "contains": "c"}', ":1: .*twice"),
        ("jsonl", row(expect={"contains": "c"}), ":3: .*twice"),
        ("jsonl", row(contains=" "), ":3: expect.contains"),
        ("jsonl", row(contains=47.5), ":3: .*in quotes"),
        ("jsonl", row(json_schema={"$schema": 5}), ":3: .*not a valid JSON Schema"),
        ("jsonl", row(image="~" + "A" * 9000), ":3: there is no image file"),
        ("jsonl", row(regex="(a"), ":3: .*not a valid regular expression"),
        ("jsonl", row(json_schema={"type": "text"}), ":3: .*not a valid JSON Schema"),
        ("jsonl", row(json_schema={"$ref": "other.json"}), ":3: .*leaves the schema"),
        ("jsonl", row(tool_call="put", tools=[TOOL]), ":3: .*not among the case's tools"),
        ("jsonl", row(top=2, documents=["a", "b"]), ":3: .*index from 0 to 1"),
        ("jsonl", row(promt="a"), ":3: .*did you mean 'prompt'"),
        ("jsonl", row(prompt=None, messages=[{"role": "boss", "content": "a"}]), ":3: messages.0"),
        ("jsonl", row(image="gone.png"), ":3: there is no image file"),
        ("jsonl", row(name="\ud800"), ":3: "),
        ("jsonl", "[" * 100_000, ":1: not valid JSON"),
        ("jsonl", f"{LINES[0]}\n" * (MAX_CASES + 1), "over the limit"),
        ("yaml", "- {prompt: a, contains: b}\n- just text", ":2: a case is a mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_refused_with_its_line(suffix, text, words, saved):
    with pytest.raises(InputError, match=words):
        read_cases(saved(suffix, text))


@pytest.mark.parametrize(
    ("task", "keys", "unfit"),
    [
        ("chat", {"top": 0, "documents": ["a", "b"]}, "top"),
        ("chat", {"image": "data:image/png;base64,AA=="}, "images"),
        ("completion", {"system": "Be brief."}, "system"),
    ],
)
def test_a_case_must_suit_the_model(task, keys, unfit, saved):
    with pytest.raises(InputError, match=f":3: .*cannot have `{unfit}`"):
        cases_for(task, saved("jsonl", row(**keys)))
