"""Tools and reasoning in each family's format, on a model that says what tests/it/host/tools.rs dictates."""

import json
import sys
from typing import Any

import jsonschema
import openai
from checks import client, prompt_of, refused, run_checks

cases = json.loads(sys.argv[2])
QUESTION = [{"role": "user", "content": "Tide?"}]
PORT = {"type": "object", "properties": {"port": {"enum": ["Leith", "Łeba"], "type": "string"}}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": PORT}},
    {
        "type": "function",
        "function": {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
    },
]
# llama.cpp can make no grammar of this one.
ODD = {
    "type": "object",
    "properties": {
        "port": {"$ref": "#/$defs/port"},
        "code": {"anyOf": [{"type": "string", "pattern": r"\d+(?=x)"}, {"type": "null"}]},
        "note": {"type": ["string", "null"]},
        "days": {"type": "integer"},
        "is_high": {"type": "boolean"},
        "at": {"$ref": "elsewhere.json"},
    },
    "required": ["port"],
    "$defs": {"port": {"enum": ["Leith"]}},
}
ALL_TOOLS = [*TOOLS, {"type": "function", "function": {"name": "odd", "description": "Odd.", "parameters": ODD}}]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def chat(model: str, **fields: Any) -> Any:
    return client.chat.completions.create(model=model, **{"messages": QUESTION, "tools": TOOLS, **fields})


def summary(choice: Any) -> dict[str, Any]:
    calls = [[it.function.name, json.loads(it.function.arguments)] for it in choice.message.tool_calls or []]
    assert choice.finish_reason == ("tool_calls" if calls else "stop"), choice
    thoughts = getattr(choice.message, "reasoning_content", "")
    return {"content": choice.message.content or "", "thoughts": thoughts.strip(), "calls": calls}


def check_whole_and_streamed_answers() -> None:
    for name, expected in cases.items():
        assert summary(chat(name, tools=ALL_TOOLS).choices[0]) == expected, (name, chat(name, tools=ALL_TOOLS))
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        pieces = 0
        for chunk in chat(name, tools=ALL_TOOLS, stream=True):
            state.handle_chunk(chunk)
            pieces += bool(chunk.choices[0].delta.content)
        assert summary(state.get_final_completion().choices[0]) == expected, (name, state.get_final_completion())
        assert pieces > 1 or not name.endswith("plain"), name


def check_calls_and_results_reach_the_next_prompt() -> None:
    for name in [name for name in cases if name.endswith("call")]:
        message = chat(name).choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "At 14:07"} for call in message.tool_calls]
        messages = [*QUESTION, message.to_dict(), *results]
        prompt = prompt_of(name, messages=messages, tools=TOOLS)
        first = prompt_of(name, messages=QUESTION, tools=TOOLS)
        assert "High water." in first and prompt.count("At 14:07") == len(results), (name, prompt)
        assert prompt.count("Leith") == first.count("Leith") + 1, (name, prompt)
        assert chat(name).choices[0].message.tool_calls[0].id != message.tool_calls[0].id

        # The same turn through /v1/responses must give the same prompt.
        with client.responses.stream(model=name, input="Tide?", tools=FLAT_TOOLS) as stream:
            output = stream.get_final_response().output
        calls = [item for item in output if item.type == "function_call"]
        assert [[it.name, json.loads(it.arguments)] for it in calls] == cases[name]["calls"]
        results = [{"type": "function_call_output", "call_id": it.call_id, "output": "At 14:07"} for it in calls]
        again = client.responses.create(model=name, input=[*QUESTION, *output, *results], tools=FLAT_TOOLS)
        assert again.usage.input_tokens == chat(name, messages=messages).usage.prompt_tokens, name


def check_a_past_call_is_shown_as_other_hosts_wrote_it_and_without_tools() -> None:
    function = {"name": "tide", "arguments": '{"port": "Leith"}'}
    call = {"id": "call_0123456789abcdef", "type": "function", "function": function}
    messages = [
        *QUESTION,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "At 14:07"},
    ]
    for name in [name for name in cases if name.endswith("call")]:
        prompt = prompt_of(name, messages=messages)
        assert "Leith" in prompt and "At 14:07" in prompt, (name, prompt)
    assert "Hm.\n\nWait." in prompt_of("gptoss-call", messages=messages)


def check_a_grammar_forces_calls_of_a_model_that_babbles() -> None:
    # An end is taken as soon as the grammar allows one.
    fields = {"temperature": 1, "logit_bias": {"257": 100, "125": 20}, "max_tokens": 600}
    for family in sorted({name.split("-")[0] for name in cases}):
        # In these formats a text argument may be any text, which this model would never end.
        tools = TOOLS[1:] if family in ["qwen35", "gemma4"] else TOOLS
        named = [{"type": "function", "function": {"name": tool["function"]["name"]}} for tool in tools]
        for seed, choice in enumerate(["required", "required", *named]):
            answer = chat(f"{family}-free", **fields, seed=seed, tools=tools, tool_choice=choice)
            calls = summary(answer.choices[0])["calls"]
            names = [name for name, _ in calls]
            assert names if choice == "required" else names == [choice["function"]["name"]], (family, answer)
            for name, arguments in calls:
                jsonschema.validate(arguments, PORT if name == "tide" else {"type": "object"})


def check_a_forced_or_strict_call_may_follow_thoughts() -> None:
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    for name in ["qwen3-call", "gemma4-call", "gptoss-call", "llama-call"]:
        assert summary(chat(name, tools=strict).choices[0]) == cases[name], name
    for name in ["qwen3-thinks", "gemma4-thinks", "gptoss-thinks", "llama-call"]:
        # The model would end its answer inside the thought block.
        forced = chat(name, tool_choice="required", logit_bias={"257": 100})
        assert summary(forced.choices[0]) == cases["llama-call"], (name, forced)
    # This model can only name a port that the schema lacks.
    assert cases["qwen3-unlisted"]["calls"] and refused(chat, model="qwen3-unlisted", tools=strict) is None


def check_choices() -> None:
    assert len(chat("qwen2-two").choices[0].message.tool_calls) == 2
    assert len(chat("qwen2-two", parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert "High water" not in prompt_of("qwen2-two", messages=QUESTION, tools=TOOLS, tool_choice="none")
    assert chat("qwen2-two", tool_choice="none").choices[0].message.content.count("<tool_call>") == 2
    cut = chat("qwen2-two", max_tokens=30).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls, len(cut.message.content)) == ("length", None, 30)

    nameless = {"type": "function", "function": {"name": "a b"}}
    for tools in [[nameless], TOOLS + TOOLS, [3], [{"type": "function", "function": {"name": "f", "parameters": []}}]]:
        assert refused(chat, model="qwen2-two", tools=tools) == "tools"
    assert (
        refused(chat, model="qwen2-two", tool_choice={"type": "function", "function": {"name": "x"}}) == "tool_choice"
    )
    assert refused(chat, model="qwen2-two", response_format={"type": "json_object"}) == "response_format"


def check_reasoning() -> None:
    def prompt(model: str, **fields: Any) -> str:
        return prompt_of(model, messages=QUESTION, **fields)

    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert prompt("qwen3-free", **off) == prompt("qwen3-free", reasoning_effort="none") == prompt("fixed")
    assert prompt("fixed") == prompt("fixed", **off) == prompt("qwen3-free") + "<think>\n\n</think>\n\n"
    assert refused(prompt, model="fixed", reasoning_effort="high") == "reasoning_effort"
    assert "Reasoning: high" in prompt("gptoss-free", reasoning_effort="high")
    identity = {"chat_template_kwargs": {"model_identity": "You are Tide."}}
    assert "You are Tide." in prompt("open", **identity)
    assert refused(prompt, model="gptoss-free", **identity) == "chat_template_kwargs.model_identity"
    assert refused(prompt, model="open", reasoning_effort="low") == "reasoning_effort"
    assert refused(prompt, model="open", chat_template_kwargs={"nothing": 1}) == "chat_template_kwargs.nothing"

    # This template opens a thought block, and the model never closes it.
    thought = chat("qwen35-free", tools=[], reasoning_effort="minimal", logit_bias={"97": 100}, max_tokens=150)
    assert thought.usage.completion_tokens_details.reasoning_tokens == 128 and thought.choices[0].message.content


run_checks(globals())
