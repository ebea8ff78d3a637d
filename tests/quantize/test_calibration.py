import json
import random
from itertools import islice

import pytest
from transformers import AutoTokenizer

import modelkiln
from modelkiln.quantize.calibration import OPENINGS, file_windows, openings, sampled_windows
from modelkiln.quantize.inputs import BUILT_IN_TEXT, BUILT_IN_TOKENS, SEARCH_TEXTS
from modelkiln.recipe.keys import WINDOW
from modelkiln.source.prompts import CONTINUED_TEXT, quality_texts
from modelkiln.source.replies import built_in_questions
from modelkiln_serve.common.errors import InputError
from tests.support.sources import spec_of

PROSE = "".join(f"Lamp number {n} stands at the corner of street {n * 7}.\n" for n in range(200))
CHAT = [{"role": "user", "content": "Which way?"}, {"role": "assistant", "content": "Left. " * 40}]


@pytest.fixture(scope="module")
def spec(tiny_source):
    return spec_of(tiny_source)


@pytest.fixture
def windows_of(spec, tmp_path):
    def windows(name, data):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        ids = file_windows(spec, tmp_path / name, 4)
        return AutoTokenizer.from_pretrained(spec.folder).batch_decode(ids)

    return windows


@pytest.mark.slow
def test_sampled_text_is_varied_and_repeatable(spec):
    first, again, other = (sampled_windows(spec, None, 4, seed) for seed in (0, 0, 1))
    assert [len(window) for window in first] == [WINDOW] * 4
    assert len({token for window in first for token in window}) > WINDOW
    assert first == again != other


def test_the_model_is_given_tools_where_its_template_takes_them(spec):
    tokenizer = AutoTokenizer.from_pretrained(spec.folder)

    def prompts(template):
        tokenizer.chat_template = template
        return tokenizer.batch_decode(list(islice(openings(tokenizer, random.Random(0)), 20)))

    ask = "[{{ messages[0].content }}]"
    assert sum('"parameters"' in p for p in prompts("{{ tools | tojson }}" + ask)) == 2
    refusing = prompts("{% if tools %}{{ raise_exception('no tools') }}{% endif %}" + ask)
    assert sum(p.startswith("[") and p.endswith("]") for p in refusing) == 8


def test_the_built_in_text_is_as_long_as_the_default_counts_on(spec):
    count = BUILT_IN_TOKENS // WINDOW
    assert len(file_windows(spec, BUILT_IN_TEXT, count)) == count


def test_a_text_is_sampled_from_end_to_end_however_it_was_saved(windows_of):
    plain = windows_of("a.txt", PROSE)
    assert len(plain) == 4
    assert "number 0 " in plain[0]
    assert "number 150 " in plain[-1]
    assert windows_of("b.txt", PROSE.replace("\n", "\r\n").encode("utf-8-sig")) == plain
    assert windows_of("c.txt", PROSE.encode("utf-16")) == plain


def test_chats_go_through_the_template_and_start_their_windows(windows_of):
    lines = [{"messages": CHAT}, CHAT] * 6 + [{"text": "Plain."}]
    windows = windows_of("chats.jsonl", "\r\n\r\n".join(map(json.dumps, lines)))
    assert all(window.startswith("<|im_start|>system") for window in windows)
    assert "<|im_start|>user\nWhich way?<|im_end|>" in windows[0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.txt", "Too short.", "has 3 tokens; give at least 256"),
        ("a.txt", b"caf\xe9", "a.txt:1: this is not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "a.jsonl:2: this line is not valid JSON"),
        ("a.jsonl", '\n{"prompt": "a"}', "a.jsonl:2: each line must be"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "a.jsonl:1: each line must be"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(windows_of, name, text, message):
    with pytest.raises(InputError, match=message):
        windows_of(name, text)


@pytest.mark.parametrize("own_gate_text", [False, True])
def test_calibrating_on_the_gates_text_is_refused_before_the_source_is_read(
    own_gate_text, tmp_path
):
    (gate := tmp_path / "gate.txt").write_text(PROSE)
    scored = PROSE if own_gate_text else dict(quality_texts(None))["prose"]
    (text := tmp_path / "mine.txt").write_text("A new beginning. " + scored.replace(" ", "  "))
    settings = {"targets.0.calibration.text": text} | (
        {"gates.text": gate} if own_gate_text else {}
    )
    with pytest.raises(InputError, match="repeats the text that the quality gate scores"):
        modelkiln.export(tmp_path / "never-read", effort="best", out=tmp_path, settings=settings)


def test_no_built_in_text_shares_a_passage_with_the_gates():
    questions = [question.text for question in built_in_questions()]
    scored = " ".join([*(text for _, text in quality_texts(None)), *questions, CONTINUED_TEXT])
    assert not [q for q in questions if q in BUILT_IN_TEXT.read_text(encoding="utf-8")]
    others = [text for _, text in quality_texts(None, SEARCH_TEXTS)]
    others += [file.read_text(encoding="utf-8") for file in (OPENINGS, BUILT_IN_TEXT)]
    for text in others:
        assert not [text[i : i + 50] for i in range(len(text) - 50) if text[i : i + 50] in scored]
