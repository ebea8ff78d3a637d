"""A two-step tool loop through each protocol and SDK, against a server that is running.

    python benchmarks/serving/tool_loop.py http://127.0.0.1:8000 HuggingFaceTB/SmolLM2-1.7B-Instruct

It imports nothing of modelkiln, so `openai-agents` and `litellm` can be installed apart from it.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from typing import Any

QUESTION = "What is the weather in Paris?"
SYSTEM = "You are a helpful assistant."
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The city's name"}},
    "required": ["city"],
}
ABOUT = {"name": "get_weather", "description": "Get the current weather in a city."}
FUNCTION = ABOUT | {"parameters": PARAMETERS}
ASK = {"role": "user", "content": QUESTION}
MOST_TURNS, MOST_TOKENS = 3, 100

cities: list[str] = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return "It is 17 degrees and raining."


def _chat_loop(create: Callable[..., Any]) -> str:
    messages: list[Any] = [{"role": "system", "content": SYSTEM}, ASK]
    tools = [{"type": "function", "function": FUNCTION}]
    for _ in range(MOST_TURNS):
        reply = create(messages=messages, tools=tools, temperature=0, max_tokens=MOST_TOKENS)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return str(message.content)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def chat(url: str, model: str) -> str:
    from openai import OpenAI

    create = OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions.create
    return _chat_loop(lambda **request: create(model=model, **request))


def responses(url: str, model: str) -> str:
    from openai import OpenAI

    client, items = OpenAI(base_url=f"{url}/v1", api_key="unused"), [ASK]
    settings = {"instructions": SYSTEM, "temperature": 0, "max_output_tokens": MOST_TOKENS}
    tools = [{"type": "function", **FUNCTION}]
    for _ in range(MOST_TURNS):
        with client.responses.stream(model=model, input=items, tools=tools, **settings) as stream:
            reply = stream.get_final_response()
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            return str(reply.output_text)
        items += reply.output
        for call in calls:
            result = get_weather(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    return ""


def messages(url: str, model: str) -> str:
    from anthropic import Anthropic

    client, turns = Anthropic(base_url=url, api_key="unused"), [ASK]
    settings = {"system": SYSTEM, "max_tokens": MOST_TOKENS, "extra_body": {"temperature": 0}}
    tools = [ABOUT | {"input_schema": PARAMETERS}]
    for _ in range(MOST_TURNS):
        with client.messages.stream(model=model, messages=turns, tools=tools, **settings) as stream:
            reply = stream.get_final_message()
        if reply.stop_reason != "tool_use":
            return str(reply.content[0].text)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": get_weather(**block.input)}
            for block in reply.content
            if block.type == "tool_use"
        ]
        turns += [{"role": "assistant", "content": reply.content}, ASK | {"content": results}]
    return ""


def agents_sdk(url: str, model: str) -> str:
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="unused")
    agent = agents.Agent(
        name="Forecaster",
        instructions=SYSTEM,
        model=agents.OpenAIResponsesModel(model, client),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=MOST_TOKENS),
        tools=[agents.function_tool(get_weather)],
    )
    return str(agents.Runner.run_sync(agent, QUESTION, max_turns=MOST_TURNS).final_output)


def lite_llm(url: str, model: str) -> str:
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    where = {"model": f"openai/{model}", "api_base": f"{url}/v1", "api_key": "unused"}
    try:
        litellm.completion(messages=[ASK | {"content": "a b " * 300_000}], **where)
    except litellm.ContextWindowExceededError:
        return _chat_loop(lambda **request: litellm.completion(**where, **request))
    return "an overlong prompt was answered"


LOOPS = {loop.__name__: loop for loop in (chat, responses, messages, agents_sdk, lite_llm)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--only", action="append", choices=list(LOOPS))
    arguments, failures = parser.parse_args(), 0
    for name in arguments.only or LOOPS:
        cities.clear()
        answer = LOOPS[name](arguments.url, arguments.model)
        right = cities == ["Paris"] and "17" in answer
        failures += not right
        print(f"{name}: {'right' if right else 'WRONG'}, called for {cities}, said {answer!r}")
    return failures


if __name__ == "__main__":
    sys.exit(main())
