"""Names, limits and bad input."""

import codecs
import json

import openai
import pytest

from tests.serve.harness import user, wait_until

HELLO = {"model": "gguf", "messages": user("Hello"), "max_tokens": 1}
ENDLESS = {"extra_body": {"ignore_eos": True}}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize("prefix", ["/v1", "/v3"])
def test_routes_answer_under_both_prefixes(tiny, prefix):
    client = tiny.client.with_options(base_url=tiny.url + prefix)
    assert [model.id for model in client.models.list()] == ["gguf", "openvino"]
    assert client.models.retrieve("gguf").max_model_len == 512
    assert client.chat.completions.create(**HELLO).usage.completion_tokens == 1
    assert client.completions.create(model="gguf", prompt="a", max_tokens=1).choices


def test_codex_is_told_the_context(tiny):
    assert "models" not in tiny.http.get("/v1/models").json()
    entry, _ = tiny.http.get("/v1/models?client_version=0.177.4").json()["models"]
    assert (entry["slug"], entry["context_window"]) == ("gguf", 512)
    assert entry["base_instructions"] and 0 < entry["auto_compact_token_limit"] < 512


def test_a_wrong_name_lists_the_right_ones(tiny):
    with pytest.raises(openai.NotFoundError, match="Served here: gguf, openvino") as caught:
        tiny.client.chat.completions.create(**HELLO | {"model": "other"})
    assert caught.value.code == "model_not_found"


def test_the_default_limit_is_the_context_that_is_left(tiny, model):
    chat = tiny.client.chat.completions.create(model=model, messages=user("a " * 400), **ENDLESS)
    legacy = tiny.client.completions.create(model=model, prompt=[50] * 450, **ENDLESS)
    beyond = tiny.client.completions.create(model=model, prompt=[50] * 511, max_tokens=9, **ENDLESS)
    for reply in (chat, legacy, beyond):
        assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 512)


def test_max_completion_tokens_wins(tiny, model):
    request = HELLO | {"model": model, "max_completion_tokens": 3}
    assert tiny.client.chat.completions.create(**request, **ENDLESS).usage.completion_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "count"),
    [([50] * 512, "512"), (" a" * 600, "600"), ("a" * 900_000, r"at least \d+")],
    ids=["ids", "text", "huge"],
)
def test_an_overlong_prompt_gets_both_counts_and_a_log_line(tiny, model, stream, prompt, count):
    logged = tiny.log.count("context_length_exceeded")
    with pytest.raises(openai.BadRequestError, match=f"has {count} tokens.* 512 tokens") as caught:
        tiny.client.completions.create(model=model, prompt=prompt, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 512" in caught.value.message
    wait_until(lambda: tiny.log.count("context_length_exceeded") > logged, "it is logged")


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": user("a") * 2049}, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0"),
        ({"messages": user([{"type": "input_audio", "input_audio": {}}])}, "messages.0.content.0"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"stop": ["a", ""]}, "stop.1"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"mirostat": 2}, "mirostat"),
        ({"modalities": ["audio"]}, "modalities.0"),
        ({"continue_final_message": True}, "messages"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tool_choice": TOOL}, "tool_choice"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_chat_setting_is_named(tiny, change, param):
    response = tiny.http.post("/v1/chat/completions", json=HELLO | change)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [-1]},
        {"prompt": [10**30]},
        {"prompt": [1, "a"]},
        {"prompt": ["a"] * 129},
        {"suffix": "a"},
        {"best_of": 2},
        {"max_tokens": 0},
    ],
)
def test_a_bad_completion_setting_is_named(tiny, model, change):
    response = tiny.http.post("/v1/completions", json={"model": model, "prompt": "a"} | change)
    assert response.status_code == 400
    assert response.json()["error"]["param"] in change


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"top_p": NaN}', b'{"model": "\\ud800"}', b"[" * 100_000],
    ids=["empty", "cut", "list", "not UTF-8", "NaN", "surrogate", "deep"],
)
def test_a_body_that_is_no_json_object(tiny, body):
    response = tiny.http.post("/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_json")


def test_nulls_and_bookkeeping_fields_pass(tiny):
    extras = {"user": "me", "store": False, "stop": None, "seed": None, "audio": None}
    assert tiny.http.post("/v1/chat/completions", json=HELLO | extras).status_code == 200


@pytest.mark.parametrize(
    "change",
    [
        {"modalities": ["text"], "cache_prompt": True, "reasoning_effort": "high"},
        {"prediction": {"type": "content", "content": "Hi"}, "repeat_penalty": 1.1},
        {"max_tokens": -1, "stop": list("aeiou ")},
        {"tools": [TOOL], "response_format": {"type": "json_object"}},
    ],
)
def test_what_real_clients_send_is_accepted(tiny, change):
    body = codecs.BOM_UTF8 + json.dumps(HELLO | change).encode()
    response = tiny.http.post("/v1/chat/completions", content=body)
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    "settings",
    [
        {"seed": -(10**30), "max_tokens": 2},
        {"temperature": 1e-300, "top_p": 1e-300},
        {"temperature": 2e-4, "top_k": 2**31 - 1, "repetition_penalty": 0.01},
        {"top_p": 1e-300, "min_p": 1e-300},
        {"min_p": 1 - 1e-12, "top_p": 1 - 1e-12},
        {"top_k": -1, "frequency_penalty": -2, "presence_penalty": -2},
        {"prompt": "\0\ufffd\U0010ffff<|im_end|>"},
    ],
)
def test_extreme_settings_get_an_answer(tiny, model, settings):
    request = {"model": model, "prompt": "a", "max_tokens": 4} | settings
    response = tiny.http.post("/v1/completions", json=request)
    assert response.status_code == 200, response.text


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit(tiny, chunked):
    body = json.dumps(HELLO | {"user": "a" * 10**6}).encode()
    response = tiny.http.post("/v1/chat/completions", content=iter([body]) if chunked else body)
    assert response.status_code == 413
    assert "1000000 bytes" in response.json()["error"]["message"]


def test_unknown_routes_and_methods_have_the_same_error_shape(tiny):
    for path, status in (("/v1/nothing", 404), ("/v1/completions", 405)):
        response = tiny.http.get(path)
        assert response.status_code == status
        assert path in response.json()["error"]["message"]


def test_the_log_has_a_line_for_each_request_and_no_forged_one(tiny):
    tiny.http.post("/v1/chat/completions", json=HELLO | {"model": "x\nFORGED \x1b[31m"})
    tiny.http.get("/%0AFORGED")
    reply = tiny.client.chat.completions.create(**HELLO | {"messages": user("my secret")})
    wait_until(lambda: reply.id in tiny.log, "the request is logged")
    (line,) = (line for line in tiny.log.splitlines() if reply.id in line)
    assert "POST /v1/chat/completions 200 model=gguf" in line and "completion_tokens=1" in line
    assert tiny.log.count("FORGED") >= 2
    assert not any(text in tiny.log for text in ("\nFORGED", "\x1b", "my secret"))
