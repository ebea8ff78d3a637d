"""What an OpenAI client may rely on, from both engines, on a real model."""

import math

import openai
import pytest

from tests.serve.harness import streamed_text, user

FRANCE = user("What is the capital of France?")
STORY = user("Tell me a long story about a dragon.")
COUNTING = "1, 2, 3, 4, 5, 6, 7,"


def chat(server, model, messages=STORY, **settings):
    settings = {"temperature": 0, "max_tokens": 12} | settings
    return server.client.chat.completions.create(model=model, messages=messages, **settings)


def say(server, model, messages=STORY, **settings):
    return chat(server, model, messages, **settings).choices[0].message.content


def complete(server, model, prompt=COUNTING, **settings):
    settings = {"temperature": 0, "max_tokens": 12} | settings
    return server.client.completions.create(model=model, prompt=prompt, **settings)


def test_a_chat_ends_its_turn_and_reports_usage(smol, model):
    reply = chat(smol, model, FRANCE, max_tokens=openai.omit)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", model, "stop")
    assert reply.usage.prompt_tokens == 37
    assert reply.usage.total_tokens == 37 + reply.usage.completion_tokens


def test_a_stream_has_the_role_first_and_usage_last(smol, model):
    *chunks, last = chat(smol, model, stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["length"]
    assert {(chunk.id, chunk.created, chunk.usage) for chunk in chunks} == {
        (last.id, last.created, None)
    }
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    assert streamed_text(chunks)


def test_a_stream_has_usage_even_unasked(smol, model):
    *_, last = chat(smol, model, stream=True)
    assert (last.choices[0].finish_reason, last.usage.completion_tokens) == ("length", 12)


def test_a_character_split_across_tokens_streams_whole(smol, model):
    # A bare run of one emoji leaves a quantized model unsure whether to go on.
    prompt = "🦙 llama\n" * 6
    whole = complete(smol, model, prompt).choices[0].text
    pieces = [chunk.choices[0].text for chunk in complete(smol, model, prompt, stream=True)]
    assert "".join(pieces) == whole
    assert whole.startswith("🦙 llama\n🦙")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [(", 10", " 8, 9", "stop"), (["9, 1x", "0,!"], " 8, 9, 10,", "length")],
    ids=["across tokens", "near misses"],
)
def test_stop_strings(smol, model, stream, stop, text, reason):
    reply = complete(smol, model, stop=stop, stream=stream, max_tokens=10, logprobs=0)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == text
    assert "".join(token for choice in choices for token in choice.logprobs.tokens) == text
    assert choices[-1].finish_reason == reason


def test_a_seed_repeats_a_sample_and_no_seed_does_not(smol, model):
    say(smol, model)  # From here on, every request reuses the same prefix.
    first, again, other = (say(smol, model, temperature=1.5, seed=seed) for seed in (7, 7, -8))
    assert first == again != other
    assert len({say(smol, model, temperature=2) for _ in range(3)}) > 1


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 0.999}])
def test_each_cut_off_can_leave_only_the_best_token(smol, model, setting):
    reply = complete(smol, model, temperature=2, max_tokens=6, extra_body=setting)
    assert reply.choices[0].text == " 8, 9,"


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 5}]
)
def test_penalties_change_a_repetitive_reply(smol, model, penalty):
    plain, penalised = (
        complete(smol, model, "He said: no, no,", max_tokens=24, extra_body=body).choices[0].text
        for body in ({}, penalty)
    )
    assert plain != penalised


def test_n_gives_several_choices_even_beyond_the_slots(smol, model):
    reply = chat(smol, model, n=6, temperature=1.5, seed=1, max_tokens=6)
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert len({choice.message.content for choice in reply.choices}) > 3
    assert reply.usage.prompt_tokens == chat(smol, model, max_tokens=1).usage.prompt_tokens
    chunks = list(chat(smol, model, n=2, stream=True))
    assert streamed_text(chunks, 0) and streamed_text(chunks, 1)


def test_logprobs_follow_the_text(smol, model):
    (choice,) = chat(smol, model, FRANCE, logprobs=True, max_tokens=6).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(-4 < entry.logprob < 0 for entry in entries)


def test_top_logprobs_and_logit_bias_work_on_gguf(smol):
    reply = chat(smol, "gguf", FRANCE, logprobs=True, top_logprobs=20, max_tokens=1)
    (entry,) = reply.choices[0].logprobs.content
    values = [other.logprob for other in entry.top_logprobs]
    assert values == sorted(values, reverse=True) and len(values) == 20
    assert entry.top_logprobs[0].token == entry.token
    assert 0.8 < sum(map(math.exp, values)) <= 1
    hello = 19556
    assert say(smol, "gguf", logit_bias={hello: 100}, max_tokens=2) == "HelloHello"


@pytest.mark.parametrize("setting", [{"logit_bias": {"5": 1}}, {"top_logprobs": 2}])
def test_what_genai_cannot_honour_is_refused(smol, setting):
    with pytest.raises(openai.BadRequestError, match="OpenVINO GenAI") as caught:
        chat(smol, "openvino", logprobs=True, **setting)
    assert caught.value.param in setting


def test_content_parts_and_the_developer_role(smol, model):
    parts = [{"type": "text", "text": "What is the capital"}, {"type": "text", "text": "of Italy?"}]
    given = [{"role": "developer", "content": "Be brief."}, *user(parts)]
    plain = [{"role": "system", "content": "Be brief."}, *user("What is the capital\nof Italy?")]
    first, second = chat(smol, model, given), chat(smol, model, plain)
    assert first.usage.prompt_tokens == second.usage.prompt_tokens
    assert "Italy" in first.choices[0].message.content or "Rome" in first.choices[0].message.content


def test_completions_take_several_prompts_token_ids_and_echo(smol, model):
    reply = complete(smol, model, [COUNTING, "A, B, C, D, E,"], max_tokens=2, echo=True)
    assert [choice.text for choice in reply.choices] == [f"{COUNTING} 8", "A, B, C, D, E, F,"]
    letters = [49, 28, 389, 28, 340, 28, 422, 28, 414, 28]
    assert complete(smol, model, letters, max_tokens=2).choices[0].text == " F,"


def test_a_model_that_ends_its_turn_at_once_gives_stop_and_usage(smol, model):
    prompt = (
        "<|im_start|>user\nWhat is the capital of France? Answer in one sentence.<|im_end|>\n"
        "<|im_start|>assistant\nThe capital of France is Paris."
    )
    reply = complete(smol, model, prompt)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("", "stop")
    assert reply.usage.completion_tokens == 1
    assert complete(smol, model, prompt, extra_body={"ignore_eos": True}).choices[0].text
