"""Batches and tokens as they come."""

import itertools

import numpy as np
import pytest
import tapline
from conftest import EVERY_TOKEN, LAST_TOKEN, assert_close

TEXTS = [f"{number:b}" for number in range(2500)]


def test_the_batches_add_up_to_the_run_and_each_is_a_run(tiny):
    whole, batches = (
        tiny.run(TEXTS, capture=EVERY_TOKEN),
        list(tiny.stream(TEXTS, capture=EVERY_TOKEN, batch_size=1000)),
    )
    assert [len(it.results) for it in batches] == [1000, 1000, 500]
    assert_close(np.concatenate([it["h"] for it in batches]), whole["h"])
    assert [line for it in batches for line in it.index("h")] == whole.index("h")
    assert sum(it.manifest["counts"]["decoded_tokens"] for it in batches) == whole.manifest["counts"]["decoded_tokens"]
    second = tapline.open(batches[1].save("second"))
    assert second.results[3]["prompt"] == 1003
    assert_close(second.split("h")[3], whole.split("h")[1003])
    assert [len(it.results) for it in tiny.stream(TEXTS[:4], capture=LAST_TOKEN, batch_size=2)] == [2, 2]


def test_an_endless_input_is_read_only_a_chunk_ahead_and_the_model_serves_meanwhile(tiny):
    numbers, expected = itertools.count(), tiny.run("abba", capture=LAST_TOKEN)["h"]
    stream = tiny.stream((f"{number:b}" for number in numbers), capture=LAST_TOKEN, batch_size=100)
    for batch in itertools.islice(stream, 30):
        assert_close(tiny.run("abba", capture=LAST_TOKEN)["h"], expected)
        assert len(batch["h"]) == 100
    stream.close()
    assert next(numbers) <= 3000 + 2304


def test_a_stream_gives_what_had_finished_before_its_error(tiny):
    counts = []
    with pytest.raises(tapline.RunError, match="^prompt 2500: "):
        for batch in tiny.stream([*TEXTS, ""], capture=LAST_TOKEN, batch_size=1000):
            counts.append(len(batch["h"]))
    assert counts == [1000, 1000, 48]


def test_steps_add_up_to_each_answer_with_its_frames(smol):
    keys = {"chat": True, "capture": {"h": {"layers": [3, 9], "tokens": "generated"}}}
    keys["generate"] = {"max_tokens": 6, "logprobs": 2}
    stream = smol.stream_tokens(["Say hi.", "Name a fish."], **keys)
    steps, expected = list(stream), smol.run(["Say hi.", "Name a fish."], **keys)
    for number, result in enumerate(expected.results):
        own = [it for it in steps if it.prompt == number]
        tokens = [it for it in own if it.token_id is not None]
        assert ("".join(it.text for it in own), own[-1].finish) == (result["text"], result["finish"])
        assert [it.token_id for it in tokens] == [it.logprob["token_id"] for it in tokens] == result["token_ids"]
        assert_close([it.frames["h"] for it in tokens], expected.split("h")[number])
    assert_close(stream.run["h"], expected["h"])


def test_tokens_come_while_it_generates_and_dropping_the_stream_ends_that(tiny):
    calls = []
    steer = {"s": {"layers": 0, "call": lambda rows, _: calls.append(1) or rows}}
    generate = {"max_tokens": 200, "sampler": [{"grammar": {"gbnf": 'root ::= "a"{300}'}}, "greedy"]}
    for _ in itertools.islice(tiny.stream_tokens("ab", steer=steer, generate=generate), 5):
        tiny.run("b", capture=LAST_TOKEN)
    assert 5 <= len(calls) <= 7
