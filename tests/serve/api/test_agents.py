"""What agents send and expect, beyond a plain call and its result."""

import asyncio
import base64
import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from modelkiln_serve.api.bodies import parse_body
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.messages.requests import MessagesRequest
from modelkiln_serve.api.openai.images import load_images
from modelkiln_serve.api.openai.requests import ChatRequest
from modelkiln_serve.api.openai.translate import from_chat
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.api.responses.replies import ResponsesReply
from modelkiln_serve.api.responses.requests import ResponsesRequest
from modelkiln_serve.engines.base import ChatFormat, RefusedError
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.worker.messages import Delta
from tests.serve.chat.templates import HERMES
from tests.serve.harness import user
from tests.serve.pictures import disc, file_of, linked, part, showing

PNG = base64.b64encode(file_of(disc("red"))).decode()
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
PDF = {"type": "document", "source": IMAGE["source"] | {"media_type": "application/pdf"}}
EVENT = TypeAdapter(ResponseStreamEvent)
ANSWER = {"role": "assistant", "content": "Yes."}
FIND = {"type": "function", "name": "find"}
PATCH = {"type": "custom", "name": "patch"}
PATCH["format"] = {"type": "grammar", "syntax": "lark", "definition": "start: LINE+"}
ATLAS = {"type": "namespace", "name": "atlas", "description": "Maps.", "tools": [FIND, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client"}


def read(kind, task="chat", template=HERMES, **body):
    """The request, and what the engine is asked."""
    request = parse_body(kind, json.dumps({"model": "m"} | body).encode())
    chat = request.as_chat()
    images = asyncio.run(load_images(chat, task, ServerOptions(max_images=2)))
    return request, from_chat(chat, Serving(context=512, parallel=1), ChatFormat(template), images)


def prompt(kind, **body):
    return read(kind, **body)[1].prompts[0]


def events(text, reason="stop", error=None, **body):
    """Of a Responses stream in which the model says this."""
    request, asked = read(ResponsesRequest, **{"input": "Hi"} | body)
    reply = ResponsesReply(request, asked, None)
    reply.latest[0] = Delta(0, 0, text, [], 1, None, 1, reason)
    data = reply.stream([reply.latest[0]]) + (reply.failure(error) if error else b"")
    found = [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: ")]
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return [EVENT.validate_python(event) for event in found]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_each_kind_of_tool_is_called_in_its_own_shape_and_comes_back_as_the_model_wrote_it():
    tools = [FIND, ATLAS, SEARCH]
    calls = [call("find", a=1), call("atlas__find", a=2), call("atlas__patch", input='+"é"\n')]
    calls.append(call("tool_search", query="maps"))
    output = events("".join(calls), tools=tools)[-1].response.output
    plain, member, custom, search = output
    assert (plain.name, plain.namespace, plain.arguments) == ("find", None, '{"a": 1}')
    assert (member.name, member.namespace, member.arguments) == ("find", "atlas", '{"a": 2}')
    assert (custom.type, custom.namespace, custom.input) == ("custom_tool_call", "atlas", '+"é"\n')
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "maps"})

    found = {"type": "tool_search_output", "call_id": search.call_id}
    found["tools"] = [FIND | {"name": "found_later"}, {"type": "code_interpreter"}]
    history = [*user("Hi"), *(item.to_dict() for item in output), found]
    text = prompt(ResponsesRequest, input=history, tools=tools)
    assert "".join(calls).replace("\\u00e9", "é") in text
    assert "Maps." in text and "start: LINE+" in text and "found_later" in text


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        (FIND, "atlas__find"),
        ({"type": "custom", "name": "patch"}, "atlas__patch"),
        ({"type": "allowed_tools", "mode": "required", "tools": [FIND]}, "atlas__find"),
    ],
)
def test_a_choice_finds_its_tool_in_a_namespace(choice, name):
    _, asked = read(ResponsesRequest, input="Hi", tools=[ATLAS], tool_choice=choice)
    assert asked.expected.named == name


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([ATLAS, FIND | {"name": "atlas__find"}], "both be named 'atlas__find'"),
        ([ATLAS | {"name": f"n{index}"} for index in range(65)], "over the limit of 128"),
        ([ATLAS | {"tools": [ATLAS]}], "only function and custom"),
    ],
)
def test_namespaces_that_cannot_be_shown_are_refused(tools, words):
    with pytest.raises(ApiError, match=words):
        read(ResponsesRequest, input="Hi", tools=tools)


def test_the_history_can_change_the_tools():
    change = {"type": "configuration_update", "tools": {"remove": [FIND | {"namespace": "atlas"}]}}
    request, _ = read(ResponsesRequest, input=[change, *user("Hi")], tools=[FIND, ATLAS])
    assert list(request.offered) == ["find", "atlas__patch"]

    old, new = ({"name": name, "input_schema": {}} for name in ("old", "new"))
    blocks = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": new}},
    ]
    messages = [*user("Hi"), {"role": "system", "content": blocks}]
    assert list(read(MessagesRequest, messages=messages, tools=[old])[1].expected.tools) == ["new"]


def test_a_cut_item_is_incomplete_and_a_failed_stream_says_so():
    (item,) = events("Half a", "length")[-1].response.output
    assert item.status == "incomplete"
    *_, error, last = events("Half a", None, ApiError(500, "No logits.", code="generation_failed"))
    assert (error.type, last.type, last.response.status) == ("error", "response.failed", "failed")
    assert last.response.error.message == "No logits."
    assert [item.status for item in last.response.output] == ["incomplete"]


def test_codex_alone_is_told_of_a_full_context_as_an_overflow(tiny):
    def last(**extra):
        ask = {"model": "gguf", "input": " a" * 470, "temperature": 0, "stream": True} | extra
        lines = tiny.http.post("/v1/responses", json=ask).text.splitlines()
        return json.loads(lines[-2].removeprefix("data: "))["response"]

    assert last()["status"] == "incomplete"
    assert last(client_metadata={})["error"]["code"] == "context_length_exceeded"
    assert last(client_metadata={}, max_output_tokens=2)["status"] == "incomplete"


def after_a_call(*blocks, beside=()):
    use = {"type": "tool_use", "id": "a", "name": "open", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}
    return [*user("Hi"), {"role": "assistant", "content": [use]}, *user([result, *beside])]


@pytest.mark.parametrize(
    ("block", "note", "refusal"),
    [(IMAGE, "You can read only text", "takes only text"), (PDF, "application/pdf", "'document'")],
)
def test_a_file_is_refused_only_while_the_user_can_still_take_it_back(block, note, refusal):
    for messages in (
        after_a_call(block),
        after_a_call(beside=[block]),
        [*after_a_call(beside=[block]), *user([block])],
        [*user([block]), ANSWER, *user("And?")],
        [*user([block]), *user("Never mind.")],
    ):
        text = prompt(MessagesRequest, messages=messages)
        assert note in text and PNG[:20] not in text
    with pytest.raises((ApiError, RefusedError), match=refusal):
        prompt(MessagesRequest, messages=user([block]))


def test_a_reply_with_very_many_calls_can_come_back_as_history():
    output = events(call("find") * 200, tools=[FIND])[-1].response.output
    results = [{"type": "function_call_output", "call_id": o.call_id, "output": ""} for o in output]
    history = [*user("Hi"), *(item.to_dict() for item in output), *results]
    assert prompt(ResponsesRequest, input=history, tools=[FIND]).count(call("find")) == 200


@pytest.mark.parametrize(
    ("kind", "key"),
    [(ChatRequest, "messages"), (ResponsesRequest, "input"), (MessagesRequest, "messages")],
)
def test_too_many_messages_are_an_overflow_that_an_agent_recovers_from(kind, key):
    with pytest.raises(ApiError, match="2049 messages") as caught:
        read(kind, **{key: user("a") * 2049})
    assert caught.value.code == "context_length_exceeded"
    assert caught.value.messages_body()["error"]["message"].startswith("prompt is too long")


def test_what_is_text_in_a_document_or_a_file_is_shown():
    plain = {"type": "text", "media_type": "text/plain", "data": "Body."}
    document = {"type": "document", "title": "Title", "source": plain}
    assert "Title\nBody." in prompt(MessagesRequest, messages=user([document]))
    file = {"type": "input_file", "filename": "a.txt"}
    file["file_data"] = "data:text/plain;base64," + base64.b64encode(b"Body.").decode()
    assert "a.txt:\nBody." in prompt(ResponsesRequest, input=user([file]))


def test_a_note_is_short_and_holds_no_ciphertext():
    item = {"type": "mcp_call", "encrypted_content": "Cipher", "output": "Long. " * 10_000}
    text = prompt(ResponsesRequest, input=[*user("Hi"), item, *user("And?")])
    assert "mcp_call" in text and "Long." in text and "Cipher" not in text and len(text) < 2500


def test_a_vision_model_gets_the_newest_images_that_can_be_read():
    old, new = file_of(disc("red")), file_of(disc("blue"))
    messages = [*showing(old, linked("data:;base64,AAAA")), ANSWER, *showing(new)]
    shown = prompt(ChatRequest, task="vision", messages=messages)
    assert [image.data for image in shown.images] == [new]
    assert "Only later ones fit" in shown.texts[0] and "Image 2 is not a PNG" in shown.texts[0]


def test_a_tools_image_moves_to_a_users_turn_if_the_template_shows_no_other():
    template = (
        "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' and m.role == 'user' else p.text }}{% endfor %}"
        "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}{{ tools | tojson }}"
    )
    shown = prompt(MessagesRequest, task="vision", template=template, messages=after_a_call(IMAGE))
    assert len(shown.images) == 1 and shown.texts[0].endswith("tool:[Image below]user:")


def test_instructions_that_change_or_expire_are_left_out():
    system = [part("x-anthropic-billing-header: cch=1;"), part("Be brief.")]
    brief = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert "Hurry." in prompt(MessagesRequest, messages=[*user("Hi"), brief])
    text = prompt(MessagesRequest, system=system, messages=[*user("Hi"), brief, *user("On.")])
    assert "Be brief." in text and "cch" not in text and "Hurry." not in text


def test_a_reply_that_fills_the_context_says_so(tiny):
    ask = {"model": "gguf", "messages": user(" a" * 470), "extra_body": {"temperature": 0}}
    for limit, reason in ((1000, "model_context_window_exceeded"), (2, "max_tokens")):
        assert tiny.anthropic.messages.create(**ask, max_tokens=limit).stop_reason == reason
