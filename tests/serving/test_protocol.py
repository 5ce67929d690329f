"""OpenAI's own client, against a server on the loopback interface."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
from helpers import WEATHER, chat

import tarry

HELLO = {"model": "tiny", "messages": chat("Hello"), "max_completion_tokens": 24, "seed": 3}


def test_an_answer_is_the_librarys(server, model):
    options = {"temperature": 1.1, "top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": 0.2}
    extra = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2}
    response = server.client.chat.completions.create(**HELLO, **options, logit_bias={"97": 3}, n=2, extra_body=extra)
    expected = tarry.generate(
        model, chat("Hello"), max_new_tokens=24, seed=3, n=2, logit_bias={97: 3}, **options | extra
    )
    assert [choice.message.content for choice in response.choices] == expected
    assert [(x.index, x.finish_reason, x.message.role) for x in response.choices] == [
        (n, "length", "assistant") for n in (0, 1)
    ]
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens, usage.budget_realised) == (24, 48, 72, 1)
    assert [each.id for each in server.client.models.list()] == [response.model] == ["tiny"]


@pytest.mark.parametrize("seed", [None, -1])
def test_without_a_seed_answers_differ(server, seed):
    create = server.client.chat.completions.create
    assert len({create(**HELLO | {"seed": seed}).choices[0].message.content for _ in range(3)}) == 3


def test_a_stream_adds_up_to_the_whole_answer_and_ends_with_usage(server, monkeypatch):
    monkeypatch.setattr("tarry.serving.worker.SECONDS_BETWEEN_CHUNKS", 0)
    request = HELLO | {"n": 2, "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 200}
    whole = server.client.chat.completions.create(**request)
    *chunks, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.total_tokens, {x.usage for x in chunks}) == ([], whole.usage.total_tokens, {None})
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [x for part in parts if part.logprobs for x in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        content = b"".join(bytes(x.bytes) for x in choice.logprobs.content if len(x.bytes) == 1)
        assert content.decode(errors="ignore") == choice.message.content


def test_stop_strings_parts_and_the_developer_role(server):
    create, letters = server.client.chat.completions.create, {"logit_bias": {"97": 100, "98": 100}, "temperature": 2}
    plain = [{"role": "system", "content": "Be brief."}, *chat("Hello")]
    text = create(**HELLO | letters | {"messages": plain}).choices[0].message.content
    parts = [{"type": "text", "text": "Hello"}]
    messages = [plain[0] | {"role": "developer"}, {"role": "user", "content": parts}]
    (choice,) = create(**HELLO | letters | {"messages": messages}, stop=[text[5:12]], user="me", store=False).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(text[5:12])], "stop")


def test_the_client_parses_a_structured_answer(server):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        is_old: bool

    response = server.client.chat.completions.parse(**HELLO | {"max_completion_tokens": 99}, response_format=Pet)
    assert isinstance(response.choices[0].message.parsed, Pet)
    free = server.client.chat.completions.create(
        **HELLO, response_format={"type": "json_object"}, logit_bias={"125": 99}
    )
    assert json.loads(free.choices[0].message.content) == {}


def test_tool_calls_are_indexed_streamed_and_taken_back(server, script, monkeypatch):
    monkeypatch.setattr("tarry.serving.worker.SECONDS_BETWEEN_CHUNKS", 0)
    request = HELLO | {"tools": [WEATHER], "tool_choice": "required", "max_completion_tokens": 500, "n": 8}
    request |= {"temperature": 2}
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    calls = [
        [[(x.function.name, x.function.arguments) for x in c.message.tool_calls] for c in r.choices]
        for r in (whole, streamed)
    ]
    assert calls[0] == calls[1]
    calls = (json.dumps({"name": "weather", "arguments": {"city": "Oslo"}}) for _ in range(2))
    text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    script += server.service.model.tokenizer.encode(text + "<|im_end|>")
    several = server.client.chat.completions.create(**request | {"n": 1}).choices[0].message
    assert (several.content, len({call.id for call in several.tool_calls})) == (None, 2)
    assert all(json.loads(call.function.arguments)["city"] in ("Oslo", "Zürich") for call in several.tool_calls)
    results = [{"role": "tool", "tool_call_id": several.tool_calls[0].id, "content": "rain"}]
    later = server.client.chat.completions.create(**HELLO | {"messages": [*chat("Hello"), several, *results]})
    assert later.usage.prompt_tokens > 150


@torch.no_grad()
def test_completions_echo_and_score_batches_of_ids(server, model):
    prompts = [[*b"caf\xc3\xa9"], [*range(200)] * 3]
    response = server.client.completions.create(model="tiny", prompt=prompts, echo=True, logprobs=1, max_tokens=0)
    for ids, choice in zip(prompts, response.choices, strict=True):
        expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
        scores = expected.take_along_dim(torch.tensor(ids[1:])[:, None], 1)[:, 0].tolist()
        assert choice.logprobs.token_logprobs == pytest.approx([None, *scores], abs=1e-4)
        assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(
            expected.amax(1), abs=1e-4
        )
    assert (response.choices[0].text, response.choices[0].logprobs.text_offset) == ("café", [0, 1, 2, 3, 4])


def test_completions_of_several_texts_are_the_librarys(server, model):
    request = {"model": "tiny", "prompt": ["a", "bb"], "n": 2, "seed": 1}
    expected = tarry.generate(model, ["a", "bb"], n=2, seed=1, max_new_tokens=16)
    assert [choice.text for choice in server.client.completions.create(**request).choices] == expected
    texts = [""] * 4
    for chunk in server.client.completions.create(**request, echo=True, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [prompt + text for prompt, text in zip(["a", "a", "bb", "bb"], expected, strict=True)]


def test_each_request_has_its_own_budget_under_load(serve, trained):
    client, budgets = serve(trained, budget=0.9).client, [None, 0.7, 1, 0.8] * 3

    def ask(budget):
        return client.completions.create(
            model="tiny", prompt="The", seed=0, max_tokens=50, extra_body={"budget": budget}
        )

    with ThreadPoolExecutor(len(budgets)) as pool:
        responses = list(pool.map(ask, budgets))
    for budget, response in zip(budgets, responses, strict=True):
        assert response.choices[0].text == tarry.generate(trained, "The", budget=budget or 0.9, max_new_tokens=50)
        assert response.usage.budget_requested == (budget or 0.9)
    assert responses[1].usage.budget_realised < responses[2].usage.budget_realised - 0.1


def test_clients_share_a_prefix_only_under_one_key_and_salt(server):
    def cached(key="a", **fields):
        create = server.client.with_options(api_key=key).chat.completions.create
        return create(
            **HELLO | {"messages": chat("A secret")}, extra_body=fields
        ).usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached("b"), cached(cache_salt="x"), cached(cache_salt="y")] == [0] * 4
    assert [cached(), cached("b"), cached(cache_salt="x")] == [26] * 3


@pytest.mark.parametrize("prompt", ["<|im_start|>é<|im_end|>b", [257, *b"a", 258, *b"b"]])
def test_offsets_say_where_each_token_is(server, prompt):
    options = {"echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {"99": 100}}
    (choice,) = server.client.completions.create(model="tiny", prompt=prompt, **options).choices
    pairs = [
        pair for pair in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True) if "\\" not in pair[0]
    ]
    assert [choice.text[at : at + len(token)] for token, at in pairs] == [token for token, _ in pairs]
    assert [token for token, _ in pairs][-4:] == ["<|im_end|>", "b", "c", "c"]


def test_the_clients_stream_helper_counts_each_log_probability_once(server):
    with server.client.chat.completions.stream(**HELLO, n=2, logprobs=True, logit_bias={"97": 100}) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [24, 24]


def test_fields_that_change_nothing_are_taken_and_only_a_strict_schema_is_refused(server):
    def answer(**schema):
        form = {"type": "json_schema", "json_schema": {"schema": {"const": [1], "uniqueItems": True}, **schema}}
        extra = {"prompt_cache_options": {"ttl": "30m"}, "verbosity": "medium", "reasoning_effort": "none"}
        return server.client.chat.completions.create(**HELLO, response_format=form, stop="1", extra_body=extra)

    assert answer().choices[0].message.content == "[1]"
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        answer(strict=True)


def test_a_later_turn_reports_its_cached_tokens(server):
    first = server.client.chat.completions.create(**HELLO | {"messages": chat("Remember this")})
    messages = chat("Remember this", first.choices[0].message.content, "And?")
    usage = server.client.chat.completions.create(**HELLO | {"messages": messages}).usage
    assert first.usage.prompt_tokens <= usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "another"}, 404, "ask for 'tiny'"),
        ({"audio": {"voice": "x"}}, 400, "audio is not supported"),
        ({"reasoning_effort": "high"}, 400, "has no reasoning"),
        ({"functions": [{"name": "f"}]}, 400, "functions is not supported"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": True}, 400, "temperature"),
        ({"n": 0}, 400, "n cannot be 0"),
        ({"budget": 0.5}, 400, "out of reach"),
        ({"messages": []}, 400, "messages"),
        ({"messages": chat("a" * 1100)}, 400, "context of 1024"),
        ({"messages": chat([{"type": "image_url", "image_url": {}}])}, 400, "not text"),
        ({"stop": ["a"] * 17}, 400, "at most 16"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 20, "n": 64, "max_completion_tokens": 999}, 400, "ask for fewer"),
        ({"logit_bias": {"a": 1}}, 400, "logit_bias"),
        ({"tool_choice": "required"}, 400, "no tools"),
        ({"tools": [{"type": "custom"}]}, 400, "write it so"),
        ({"response_format": {"type": "json_schema"}}, 400, "takes a field json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, 400, "enforced"),
        ({"chat_template_kwargs": {"messages": []}}, 400, "cannot set messages"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_an_error_object(server, fields, status, cause, stream):
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        server.client.chat.completions.create(**HELLO, stream=stream, extra_body=fields)
    assert (caught.value.status_code, set(caught.value.body)) == (status, {"message", "type", "param", "code"})


@pytest.mark.parametrize("prompt", [[], [[]], [-1], [[10**30]], [259], [1, "a"], [True]])
def test_bad_ids_are_refused(server, prompt):
    with pytest.raises(openai.BadRequestError):
        server.client.completions.create(model="tiny", prompt=prompt)


def test_a_failure_in_a_stream_is_an_error_event(server):
    stream = server.client.chat.completions.create(
        **HELLO, stream=True, logit_bias=dict.fromkeys(map(str, range(259)), -100)
    )
    with pytest.raises(openai.APIError, match="bans every token"):
        list(stream)
