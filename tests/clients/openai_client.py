"""Drives a host with OpenAI's own client. Run by tests/it/host/openai.rs."""

import json
import sys
from typing import Any

import numpy as np
import openai
from checks import client, post, prompt_of, refusal, refused, run_checks

reference_path, embedded_path = sys.argv[2:]
QUESTION = [{"role": "user", "content": "Name a colour."}]


def chat(model: str = "smol", **fields: Any) -> Any:
    return client.chat.completions.create(model=model, **{"messages": QUESTION, **fields})


def text(**fields: Any) -> str:
    return chat(**fields).choices[0].message.content


def check_models() -> None:
    assert [model.id for model in client.models.list()] == ["embed", "halts", "kind", "smol", "thinks", "tokens"]
    assert client.models.retrieve("smol").owned_by == "tapline"
    try:
        chat("absent")
        raise AssertionError("an absent model answered")
    except openai.NotFoundError:
        pass


def check_chat_against_transformers() -> None:
    with open(reference_path) as file:
        case = json.load(file)["answers"][0]
    fields = {"messages": case["messages"], "max_completion_tokens": len(case["token_ids"]), "logprobs": True}
    whole = chat(**fields, top_logprobs=2)
    entries = whole.choices[0].logprobs.content
    assert whole.choices[0].message.content == case["text"] == bytes(b for it in entries for b in it.bytes).decode()
    assert np.allclose([entry.logprob for entry in entries], [top[0] for top in case["top"]], atol=0.02)
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].token == entry.token for entry in entries)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(case["prompt_token_ids"]), len(entries))

    *chunks, last = chat(**fields, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == case["text"] and len(chunks) > 3
    assert sum(len(choice.logprobs.content) for choice in choices if choice.logprobs) == len(entries)
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == [whole.choices[0].finish_reason]
    assert (choices[0].delta.role, last.choices, last.usage.total_tokens) == ("assistant", [], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1


def check_sampling() -> None:
    greedy = text()
    parts = [{"role": "user", "content": [{"type": "text", "text": "Name a colour."}]}]
    assert text(temperature=0, top_p=0.5) == text(temperature=2, top_p=0) == text(messages=parts, user="me") == greedy
    assert text(temperature=2, extra_body={"top_k": 1}) == text(temperature=2, extra_body={"min_p": 1}) == greedy
    assert text(temperature=1.5, seed=1) == text(temperature=1.5, seed=1) != text(temperature=1.5, seed=2)
    assert text(frequency_penalty=-2) != greedy != text(presence_penalty=-2)
    assert text(logit_bias={"49": 100}, max_tokens=3) == "AAA"
    word = greedy.split()[2]
    assert text(stop=[word]) == greedy[: greedy.index(word)]
    several = chat(n=3, temperature=1.5, seed=1)
    assert len({choice.message.content for choice in several.choices}) == 3
    assert several.usage.prompt_tokens == chat(max_tokens=1).usage.prompt_tokens


def check_formats() -> None:
    schema = {"type": "object", "properties": {"colour": {"enum": ["teal", "plum"]}}, "required": ["colour"]}
    shaped = text(
        response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": schema}}, max_tokens=40
    )
    assert json.loads(shaped)["colour"] in ["teal", "plum"]
    assert text(response_format={"type": "json_object"}).startswith("{")


def check_system_messages() -> None:
    own = [{"role": "developer", "content": "Be brief."}, *QUESTION]
    both = [{"role": "system", "content": "Be kind.\n\nBe brief."}, *QUESTION]
    assert prompt_of("kind", messages=own) == prompt_of("smol", messages=both)
    assert text(model="kind", messages=own) == text(messages=both)


def check_thoughts_and_halts() -> None:
    whole = chat("thinks")
    assert (whole.choices[0].message.reasoning_content, whole.choices[0].message.content) == ("hmm", "yes")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4
    deltas = [chunk.choices[0].delta for chunk in chat("thinks", stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "hmm"
    cut = chat("thinks", max_tokens=3)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)

    halted = chat("halts", logprobs=True, stop=[]).choices[0]
    assert (halted.finish_reason, halted.stopped_by["plugin"]) == ("content_filter", "witness")
    assert "".join(entry.token for entry in halted.logprobs.content) == halted.message.content == "a"
    assert list(chat("halts", stream=True))[-1].choices[0].finish_reason == "content_filter"


def check_completions() -> None:
    fields = {"model": "smol", "prompt": ["The capital of France is", "One, two, three,"], "max_tokens": 3}
    whole = client.completions.create(**fields, logprobs=2)
    first = whole.choices[0]
    assert first.text.startswith(" Paris") and whole.choices[1].text.startswith(" four")
    assert "".join(first.logprobs.tokens) == first.text and first.logprobs.text_offset[:2] == [0, 6]
    assert first.logprobs.top_logprobs[0][" Paris"] == first.logprobs.token_logprobs[0]
    cut = client.completions.create(model="smol", prompt=fields["prompt"][1], stop=" four, five, s", logprobs=0)
    assert (cut.choices[0].text, cut.choices[0].logprobs.tokens) == ("", [])
    streamed = ["", ""]
    for chunk in client.completions.create(**fields, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in whole.choices]
    assert client.completions.create(model="smol", prompt=[504, 3575], max_tokens=1).usage.prompt_tokens == 2


def check_embeddings() -> None:
    expected = np.load(embedded_path).reshape(2, -1)
    for fields in [{}, {"encoding_format": "float"}, {"dimensions": 1152}]:
        answer = client.embeddings.create(model="embed", input=["Lodz is in Poland.", "Hello"], **fields)
        found = np.array([item.embedding for item in answer.data])
        assert (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < 5e-3


def check_refusals() -> None:
    wrong = {
        "tools": [{"type": "web_search"}],
        "tool_choice": "required",
        "reasoning_effort": "low",
        "store": "yes",
        "temperature": 3,
        "top_logprobs": 2,
        "logit_bias": {"99999999": 1},
        "stop": [""],
        "metadata": {"a": [0]},
        "stream_options": {"unknown": True},
        "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": {"type": "text"}}},
    }
    assert [refused(chat, **{name: value}) for name, value in wrong.items()] == list(wrong)
    assert refused(chat, model="embed") == "model"
    assert refused(client.completions.create, model="smol", prompt="a", suffix="b") == "suffix"
    assert refused(client.embeddings.create, model="embed", input="a", dimensions=8) == "dimensions"
    assert refused(client.embeddings.create, model="tokens", input="two tokens") == "model"


def check_fields_that_change_nothing() -> None:
    assert text(store=True, service_tier="flex", parallel_tool_calls=False, prompt_cache_key="k") == text()
    assert text(reasoning_effort="none", extra_body={"chat_template_kwargs": {"enable_thinking": False}}) == text()


def check_a_prompt_that_is_too_long() -> None:
    for content in ["word " * 9000, "word " * 900_000]:
        assert refusal(chat, messages=[{"role": "user", "content": content}]).code == "context_length_exceeded"
    assert refusal(client.completions.create, model="smol", prompt=[5] * 9000).code == "context_length_exceeded"
    assert refusal(client.responses.create, model="smol", input="word " * 9000).code == "context_length_exceeded"
    assert refusal(chat, temperature=3).code == "bad_request"


def check_tokenize() -> None:
    with open(reference_path) as file:
        case = json.load(file)["answers"][0]
    assert post("/tokenize", model="smol", messages=case["messages"])["tokens"] == case["prompt_token_ids"]
    found = post("/tokenize", model="smol", prompt="Łódź<|im_end|>", return_token_strs=True)
    assert (found["count"], found["max_model_len"], found["token_strs"][-1]) == (
        len(found["tokens"]),
        8192,
        "<|im_end|>",
    )
    assert post("/detokenize", model="smol", tokens=found["tokens"]) == {"prompt": "Łódź<|im_end|>"}
    assert post("/tokenize", model="smol", prompt="")["tokens"] == []
    assert refused(post, route="/tokenize", prompt="these pipelines have two models") == "model"
    assert refused(post, route="/detokenize", model="smol", tokens=[-1]) == "tokens"


def check_echo() -> None:
    """A generated answer, sent back as a prompt, must get the log-probabilities that it was generated with."""
    start = "The capital of France is"
    made = client.completions.create(model="smol", prompt=start, max_tokens=6, logprobs=3).choices[0]
    fields = {"model": "smol", "prompt": start + made.text, "echo": True, "logprobs": 3}
    read = client.completions.create(**fields, max_tokens=0, extra_body={"prompt_logprobs": 2})
    choice, logprobs = read.choices[0], read.choices[0].logprobs
    assert (choice.text, read.usage.completion_tokens) == (fields["prompt"], 0)
    assert [
        choice.text[at : at + len(it)] for at, it in zip(logprobs.text_offset, logprobs.tokens, strict=True)
    ] == logprobs.tokens
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is choice.prompt_logprobs[0] is None
    assert np.allclose(logprobs.token_logprobs[5:], made.logprobs.token_logprobs, atol=1e-4)
    assert [set(top) for top in logprobs.top_logprobs[5:]] == [set(top) for top in made.logprobs.top_logprobs]
    own, *others = choice.prompt_logprobs[1].values()
    assert (own["decoded_token"], own["logprob"]) == (" capital", logprobs.token_logprobs[1])
    assert own["rank"] > 2 and [other["rank"] for other in others] == [1, 2]
    [chunk] = client.completions.create(**fields, max_tokens=0, stream=True)
    assert chunk.choices[0].logprobs.tokens == logprobs.tokens
    assert len(chat(extra_body={"prompt_logprobs": 0}).prompt_logprobs) == chat().usage.prompt_tokens

    # lm-evaluation-harness drops the last entry, which must never be the prompt's.
    for ending in [{}, {"logit_bias": {"2": 100}}, {"logit_bias": {"49": 100}, "stop": "A"}]:
        tokens = client.completions.create(**fields, **ending, max_tokens=1).choices[0].logprobs.tokens
        assert tokens[:-1] == logprobs.tokens


def check_responses() -> None:
    fields = {"model": "smol", "instructions": "Be kind.", "input": "Name a colour.", "store": False}
    whole = client.responses.create(**fields, include=["message.output_text.logprobs"], top_logprobs=2)
    openai.types.responses.Response.model_validate(whole.to_dict())
    assert whole.output_text == text(model="kind")
    assert "".join(entry.token for entry in whole.output[0].content[0].logprobs) == whole.output_text
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Name a colour."}]}]
    cut = client.responses.create(**{**fields, "input": parts}, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    assert whole.output_text.startswith(cut.output_text)

    with client.responses.stream(model="thinks", input="?") as stream:
        events, final = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "yes"
    assert [(item.type, item.content[0].text) for item in final.output] == [("reasoning", "hmm"), ("message", "yes")]
    assert client.responses.create(model="halts", input="?").incomplete_details.reason == "content_filter"

    schema = {"type": "object", "properties": {"colour": {"enum": ["teal"]}}, "required": ["colour"]}
    shape = {"format": {"type": "json_schema", "name": "c", "schema": schema}}
    assert (
        json.loads(client.responses.create(**fields, text=shape, max_output_tokens=40).output_text)["colour"] == "teal"
    )
    assert refused(client.responses.create, **fields, previous_response_id="resp_1") == "previous_response_id"
    assert refused(client.responses.create, **fields, max_output_tokens=10**9) == "max_output_tokens"
    assert refused(client.responses.create, model="smol", input=[{"type": "item_reference", "id": "a"}]) == "input[0]"


run_checks(globals())
