import json

import pytest
import torch

import modelkiln
from modelkiln.quantize import calibration, sampling
from modelkiln.quantize.calibration import calibration_windows, load_tokenizer
from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.inputs import BUILT_IN_TEXT, SEARCH_TEXTS, Calibration
from modelkiln.recipe.keys import WINDOW
from modelkiln.source.prompts import CONTINUED_TEXT, quality_texts
from modelkiln.source.replies import built_in_questions
from modelkiln_serve.common.errors import InputError
from tests.support.families import make_family
from tests.support.tiny_vision import make_tiny_qwen_vl

PROSE = "".join(f"Lamp number {n} stands at the corner of street {n * 7}.\n" for n in range(200))
CHAT = [{"role": "user", "content": "Which way?"}, {"role": "assistant", "content": "Left. " * 40}]


@pytest.fixture(scope="module")
def decoder(tiny_source):
    return Decoder(tiny_source)


@pytest.fixture
def windows_of(tiny_source, decoder, tmp_path):
    def windows(name, data, tokens=4 * WINDOW):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        options = Calibration(tiny_source, "tiny", text=tmp_path / name, tokens=tokens)
        return load_tokenizer(options).batch_decode(calibration_windows(options, decoder))

    return windows


def test_best_starts_with_the_default_efforts_text(tiny_source, decoder, monkeypatch):
    monkeypatch.delattr(calibration, "sample_rows")
    best, default = (
        calibration_windows(Calibration(tiny_source, "a", text=text, tokens=8192), decoder)
        for text in (None, BUILT_IN_TEXT)
    )
    assert torch.equal(best, default)


def test_sampled_text_is_varied_repeatable_and_cached(tiny_source, decoder, monkeypatch):
    built_in = len(calibration_windows(Calibration(tiny_source, "", text=BUILT_IN_TEXT), decoder))

    def sampled(fingerprint, seed=0):
        options = Calibration(tiny_source, fingerprint, tokens=(built_in + 4) * WINDOW, seed=seed)
        return calibration_windows(options, decoder)[built_in:]

    first = sampled("a")
    assert first.shape == (4, WINDOW)
    assert len(first.unique()) > WINDOW
    assert torch.equal(first, sampled("b"))
    assert not torch.equal(first, sampled("a", seed=1))
    monkeypatch.delattr(calibration, "sample_rows")
    assert torch.equal(first, sampled("a"))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "nemotron_h", "vision"])
def test_the_fast_sampler_follows_the_model(family, tmp_path, monkeypatch):
    """Its own cache and attention must predict what a plain pass over the result does."""
    folder = tmp_path / "tiny"
    source = make_tiny_qwen_vl(folder) if family == "vision" else make_family(folder, family)
    decoder, seen, draw = Decoder(source), [], sampling.draw
    monkeypatch.setattr(sampling, "draw", lambda chances: seen.append(chances) or draw(chances))
    # Beyond one chunk, transformers' whole pass of Nemotron-H differs from its own cached steps.
    length = decoder.config.chunk_size if family == "nemotron_h" else 48
    rows = sampling.sample_rows(decoder, load_tokenizer(Calibration(source, "")), 2, length, 0)
    with torch.no_grad(), decoder.streaming():
        plain = decoder.model(torch.tensor(rows, device=decoder.device)).logits[:, :-1].float()
    assert (torch.stack(seen, 1) - plain.softmax(-1)).abs().sum(-1).mean() < 0.05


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
    others += [file.read_text(encoding="utf-8") for file in (sampling.OPENINGS, BUILT_IN_TEXT)]
    for text in others:
        assert not [text[i : i + 50] for i in range(len(text) - 50) if text[i : i + 50] in scored]
