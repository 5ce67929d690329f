"""Runs whole tool loops on real models, through `tarry serve` and OpenAI's client, with `tool_choice` left at auto.

A loop passes if the model makes exactly the expected calls, and then gives an answer that holds each result.

    python benchmarks/tool_calls.py ibm-granite/granite-3.3-2b-instruct
    python benchmarks/tool_calls.py HuggingFaceTB/SmolLM3-3B --efforts none low
"""

import argparse
import json
import re
import subprocess
import sys
from contextlib import contextmanager

import openai

MOST_TURNS = 4
TEMPERATURES = {"paris": 17, "tromsø": -4, "lima": 23}


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("get_weather", "Get the current weather in a city.", city={"type": "string", "description": "Its name"}),
    tool("track_order", "Look up where an order is.", number={"type": "integer", "description": "The order's number"}),
]
# A system message, a question, the calls' arguments, and what the answer must hold.
LOOPS = {
    "one call": (None, "What is the weather in Paris?", ["paris"], ["17"]),
    "a system message": ("You are a concise assistant.", "Where is my order 4711?", ["4711"], ["Ghent"]),
    "a letter beyond ASCII": (None, "What is the weather in Tromsø?", ["tromsø"], ["4"]),
    "two calls": (None, "What is the weather in Paris and in Lima?", ["lima", "paris"], ["17", "23"]),
    "no call": (None, "Who wrote Hamlet?", [], ["Shakespeare"]),
}


def argument_of(call):
    return str(next(iter(json.loads(call.function.arguments).values()), "")).lower().partition(",")[0]


def result_of(call):
    if call.function.name == "track_order":
        return {"status": "at the depot in Ghent"}
    celsius = TEMPERATURES.get(argument_of(call))
    return {"error": "no such city"} if celsius is None else {"celsius": celsius, "sky": "cloudy"}


def run_loop(client, system, question, effort):
    """Returns the calls' arguments, the last message, and the tokens of reasoning."""
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    options, arguments, reasoning = {"reasoning_effort": effort} if effort else {}, [], 0
    for _ in range(MOST_TURNS):
        response = client.chat.completions.create(
            model="m", messages=messages, tools=TOOLS, temperature=0, max_tokens=1024, **options
        )
        message = response.choices[0].message
        reasoning += response.usage.completion_tokens_details.reasoning_tokens
        print(f"  {message.model_dump(exclude_none=True)}", file=sys.stderr, flush=True)
        if not message.tool_calls or response.choices[0].finish_reason == "length":
            break
        arguments += map(argument_of, message.tool_calls)
        results = [{"tool_call_id": call.id, "content": json.dumps(result_of(call))} for call in message.tool_calls]
        messages += [message, *({"role": "tool", **result} for result in results)]
    return arguments, message, reasoning


@contextmanager
def client_for(model, weights):
    command = [sys.executable, "-m", "tarry", "serve", model, "--weights", weights, "--name", "m", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            for line in server.stdout:
                if url := re.search(r"http://127\.0\.0\.1:\d+/v1", line):
                    yield openai.OpenAI(base_url=url[0], api_key="none", timeout=3600)
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("the server did not start")
        finally:
            server.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--efforts", nargs="+", default=[None], help="values of reasoning_effort")
    options = parser.parse_args()
    with client_for(options.model, options.weights) as client:
        for effort in options.efforts:
            for name, (system, question, expected, facts) in LOOPS.items():
                arguments, message, reasoning = run_loop(client, system, question, effort)
                answer = message.content or ""
                is_clean = not message.tool_calls and not re.search(r"</?think>|</?response>|tool_call", answer)
                passed = sorted(arguments) == expected and is_clean and all(fact in answer for fact in facts)
                row = {"model": options.model, "effort": effort, "loop": name, "passed": passed}
                print(json.dumps(row | {"calls": arguments, "reasoning_tokens": reasoning}), flush=True)


if __name__ == "__main__":
    main()
