"""A tokenizer is judged by the checkpoint's own files, and the artifact is made to agree."""

import json
import shutil

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from modelkiln_serve.engines import load_tokenizer
from modelkiln_serve.model.files import recognise
from tests.support.families import PIECES, make_family, train_sentencepiece
from tests.support.tiny import edit_json, make_tiny_model
from tests.support.verdicts import converted, gate_of

pytestmark = pytest.mark.slow

LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
LLAMA |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def encode(report, text):
    return load_tokenizer(*recognise(report.artifacts[0].path)).encode(text, add_special=False)


def sentencepiece_model(folder, config=LLAMA, **options):
    train_sentencepiece(make_tiny_model(folder, vocab_size=PIECES), **options)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def save_again(folder):
    """transformers 5 writes no tokenizer.model."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    tokenizer.save_pretrained(folder)
    assert not (folder / "tokenizer.model").exists()
    return folder


@pytest.mark.parametrize("quant", ["Q8_0", "int8"])
def test_a_byte_level_tokenizer_that_is_called_llamas(quant, source_copy):
    edit_json(source_copy / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    report, text = converted(source_copy, quant), "Two words, then  12 more."
    assert (
        encode(report, text)
        == Tokenizer.from_file(str(source_copy / "tokenizer.json")).encode(text).ids
    )
    assert not gate_of(report, "tokenizer").warnings


@pytest.mark.parametrize(
    "make",
    [sentencepiece_model, lambda folder: make_family(folder, "gemma2")],
    ids=["llama", "gemma"],
)
def test_sentencepiece_saved_again_without_its_model(make, tmp_path):
    source, text = save_again(make(tmp_path / "tiny")), "The river runs."
    wanted = AutoTokenizer.from_pretrained(source).encode(text, add_special_tokens=False)
    assert encode(converted(source), text) == wanted


def test_no_space_mark_follows_a_special_token_unless_legacy(tmp_path):
    marks = ["[INST]", "[/INST]"]
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }}[/INST]{% endfor %}"
    config = LLAMA | {
        "legacy": False,
        "additional_special_tokens": marks,
        "chat_template": template,
    }
    source = sentencepiece_model(tmp_path / "tiny", config, control_symbols=marks)
    tokenizer, chat = AutoTokenizer.from_pretrained(source), "<s>[INST] Name one.[/INST]Red"
    tokenizer.save_pretrained(tmp_path / "saved")
    shutil.copy(tmp_path / "saved" / "tokenizer.json", source)
    assert encode(converted(source), chat) == tokenizer.encode(chat, add_special_tokens=False)


def test_tokenizer_model_alone_merges_by_its_scores(tmp_path):
    from sentencepiece import SentencePieceProcessor

    source = sentencepiece_model(tmp_path / "tiny", allow_whitespace_only_pieces=True)
    model = ModelProto.FromString((source / "tokenizer.model").read_bytes())
    # As in Llama, whose runs of spaces have low ids and merge last.
    for piece in (p for p in model.pieces if len(p.piece) > 1 and set(p.piece) == {"\u2581"}):
        piece.score = -1e9
    (source / "tokenizer.model").write_bytes(model.SerializeToString())
    text = "def f():\n    return the value"
    wanted = SentencePieceProcessor(model_file=str(source / "tokenizer.model")).encode(text)
    assert AutoTokenizer.from_pretrained(source).encode(text, add_special_tokens=False) != wanted
    assert encode(converted(source), text) == wanted
