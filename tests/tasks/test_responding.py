"""How a benchmark's requests become tokens, and how two models' scores are paired."""

import pytest

from modelkiln.gates.benchmarks import compare
from modelkiln.tasks.benchmarks import Framing, Request, Responses, TaskScores
from modelkiln.tasks.responding import respond


class Letters:
    """A model with a token for each letter, whose logprob is minus its code."""

    def __init__(self):
        self.spans, self.prompts = [], []

    def encode(self, text, add_special):
        return [1] * add_special + list(text.encode())

    def score(self, spans):
        self.spans += spans
        return [(-sum(ids[start:]), True) for ids, start in spans]

    def generate(self, prompts):
        self.prompts += prompts
        return ["one. two\nthree"] * len(prompts)


def responded(requests, context):
    model = Letters()
    responses = respond(requests, model, Framing(context=context, start_token="^"))
    assert responses.tokens <= context
    assert Responses.model_validate_json(responses.model_dump_json()) == responses
    return model, responses.responses


@pytest.mark.parametrize("context", [3, 8, 12, 13, 100])
def test_each_token_is_scored_once_whatever_the_context(context):
    text = "hello world"
    requests = [
        Request("loglikelihood_rolling", text),
        Request("loglikelihood", "", text),
        Request("loglikelihood", "a long question ", text),
        Request("loglikelihood", "a question", ""),
    ]
    model, responses = responded(requests, context)
    total = -sum(text.encode())
    assert responses == [total, (total, True), (total - ord(" "), True), (0, True)]
    assert all(0 < start < len(ids) < context for ids, start in model.spans)


def test_a_long_prompt_loses_its_start_and_a_reply_ends_at_the_first_stop():
    request = Request("generate_until", "abcdefgh", until=("\n", "."), max_tokens=5)
    model, responses = responded([request], 8)
    assert (model.prompts[0].ids, responses) == (list(b"fgh"), ["one"])


def scores(task, benchmark, **passes):
    return TaskScores(task=task, benchmark=benchmark, metrics={"f1": 0.5}, passes=passes)


def test_a_groups_items_are_pooled_and_what_the_source_cannot_do_is_left_out():
    names = [("a", "group"), ("b", "group"), ("c", "hard"), ("d", "arithmetic")]
    ours = [scores(*pair, acc=[True, False]) for pair in names]
    source = [scores(*pair, acc=[pair[1] != "hard"] * 2) for pair in names]
    compared = compare([*ours, scores("e", "e")], [*source, scores("e", "e")])
    assert [pair.task for pair in compared.pairs] == ["group"] * 4 + ["lm_eval arithmetic"] * 2
    assert [pair.prompt for pair in compared.pairs if pair.is_lost][1] == "item 2 of b"
    assert compared.left_out == ["hard"] and compared.metrics.keys() == set("abcde")
