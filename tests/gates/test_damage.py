"""Whatever is cut or altered, `validate` gives a verdict, and never a wrong pass."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import modelkiln
from tests.support.verdicts import outcome

SEEDED = {"derandomize": True, "database": None, "deadline": None}
# Headers lie at both ends of these files, so damage is drawn there as often as anywhere else.
PLACES = st.integers(0, 2500) | st.integers(-2500, -1) | st.floats(0, 1, exclude_max=True)
DAMAGE = st.tuples(PLACES, st.none() | st.binary(min_size=1, max_size=8))
WITHOUT_CHILDREN = {"gates.skip": ["tensors", "tokenizer"]}


def damaged(data, place, replacement):
    at = int(place * len(data)) if isinstance(place, float) else place % len(data)
    if replacement is None:
        return data[:at]
    flipped = bytes(a ^ (b or 255) for a, b in zip(data[at:], replacement, strict=False))
    return data[:at] + flipped + data[at + len(flipped) :]


def check_damage(file, path, examples, options, must_fail):
    original = file.read_bytes()

    @settings(max_examples=examples, **SEEDED)
    @given(DAMAGE)
    def check(damage):
        file.write_bytes(damaged(original, *damage))
        report = outcome(modelkiln.validate, path, settings=options)
        assert report.artifacts
        assert all(gate.message for gate in report.artifacts[0].gates)
        assert report.ok == (report.error is None)
        if must_fail(original, file.read_bytes()):
            assert not report.ok

    check()


@pytest.mark.parametrize(
    "name",
    [
        "Q8_0/tiny-Q8_0.gguf",
        "Q8_0/modelkiln-reference.json",
        "int8/openvino_model.xml",
        "int8/openvino_model.bin",
        "int8/config.json",
        "int8/graph.pbtxt",
    ],
)
def test_any_damage_to_an_artifacts_file_fails(name, repository_copy):
    file = repository_copy / "tiny" / name
    check_damage(file, file.parent, 25, WITHOUT_CHILDREN, lambda *_: True)


def was_cut(original, now):
    return len(now) < len(original.rstrip())


def test_a_damaged_manifest_gets_a_verdict(repository_copy):
    file = repository_copy / "tiny" / "Q8_0" / "modelkiln.json"
    check_damage(file, file.parent, 100, WITHOUT_CHILDREN, was_cut)


@pytest.mark.slow
def test_a_damaged_bare_gguf_gets_a_verdict_from_every_gate(tiny_gguf, tmp_path):
    file = shutil.copyfile(tiny_gguf, tmp_path / "bare.gguf")
    check_damage(file, file, 25, {}, was_cut)


@pytest.mark.parametrize("name", ["openvino_model.xml", "openvino_tokenizer.bin", "config.json"])
@pytest.mark.slow
def test_a_damaged_bare_ir_gets_a_verdict_from_every_gate(name, bare_ir):
    check_damage(bare_ir / name, bare_ir, 8, {}, was_cut)
