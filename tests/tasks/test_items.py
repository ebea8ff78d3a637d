"""The generated items: each can be passed, each can be failed, and a seed decides them."""

import json

import pytest

from modelkiln.cases.model import Answer
from modelkiln.quantize.inputs import BUILT_IN_TEXT
from modelkiln.tasks.items import ABILITIES, Selection, generate
from modelkiln.tasks.model import AnsweredItem, Outcome, SourceTasks
from modelkiln_serve.api.openai.requests import ChatRequest


def solved(item):
    if call := item.expect.tool_call:
        return Answer(calls=[{"name": call.name, "arguments": json.dumps(call.arguments)}])
    return Answer(text=item.solution)


@pytest.mark.parametrize("seed", range(3))
def test_an_item_passes_with_its_solution_and_fails_with_silence_or_its_own_words(seed):
    items = generate(Selection(seed, per_task=20), "chat")
    assert {item.ability for item in items} == set(ABILITIES)
    for item in items:
        ChatRequest.model_validate(item.request("m", "chat"))
        assert item.outcome(solved(item)).passed, item
        for wrong in "", "I cannot help with that.", item.last_request:
            assert not item.outcome(Answer(text=wrong)).passed, (item, wrong)


def test_a_seed_decides_the_items_and_a_larger_set_keeps_them():
    def ids(*selection, **more):
        return [item.id for item in generate(Selection(*selection, **more), "chat")]

    assert ids(1) == ids(1) and len(set(ids(1)) & set(ids(2))) < 5
    assert set(ids(1)) < set(ids(1, per_task=30))
    assert set(ids(1, abilities=["json"])) < set(ids(1))


def test_json_may_stand_in_a_code_fence_and_a_call_where_none_fits_fails():
    items = generate(Selection(), "chat")
    item = next(item for item in items if item.ability == "json")
    assert item.outcome(Answer(text=f"Here:\n```json\n{item.solution}\n```")).passed
    item = next(item for item in items if item.expect.no_tool_call)
    assert not item.outcome(solved(items[0]).model_copy(update={"text": item.solution})).passed


def test_a_base_model_gets_plain_prompts_and_only_its_first_line_counts():
    items = generate(Selection(), "completion")
    assert not any(item.tools or item.chat_template_kwargs for item in items)
    for item in items:
        going_on = Answer(text=f" {item.solution}\nWhat is 1 + 1?\nAnswer: 2")
        assert item.prompt.endswith("Answer:") and item.outcome(going_on).passed, item


def test_a_log_follows_the_context():
    short, long = (generate(Selection(depth=d, abilities=["recall"]), "chat") for d in (512, 4096))
    assert len(long[0].prompt) > 8 * len(short[0].prompt)
    assert long[0].prompt.index(long[0].solution) < len(long[0].prompt) * 0.55


def test_no_line_of_an_item_is_in_the_calibration_text():
    calibrated = BUILT_IN_TEXT.read_text()
    items = (item for seed in range(5) for item in generate(Selection(seed), "chat"))
    lines = {line for item in items for line in item.chat[0]["content"].splitlines() if line}
    assert len(calibrated) > 20_000 and not [line for line in lines if line in calibrated]


def test_an_ability_that_the_source_seldom_or_never_shows_is_left_out():
    def passing(ability, count):
        items = generate(Selection(abilities=[ability]), "chat")
        outcomes = (Outcome(passed=index < count, reply="") for index in range(len(items)))
        return [
            AnsweredItem(item=i, source=o, tokens=9) for i, o in zip(items, outcomes, strict=True)
        ]

    answered = [*passing("json", 5), *passing("format", 1)]
    tasks = SourceTasks.of(0, ["tools", "json", "format"], answered, "source")
    assert tasks.left_out == ["tools", "format"] and tasks.answered == answered[:10]
    assert SourceTasks.of(0, ["json", "format"], answered, "scores").answered == answered[:5]
