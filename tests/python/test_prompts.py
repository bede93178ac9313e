"""The forms that prompts can have."""

import collections
import datetime
import itertools
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tapline
from conftest import EVERY_TOKEN, LAST_TOKEN, assert_close

TEXTS = ["ab", "abba é", "b"]
ROWS = [{"text": text, "n": number} for number, text in enumerate(TEXTS)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: tuple(TEXTS),
        lambda: iter(TEXTS),
        lambda: np.array(TEXTS),
        lambda: pd.Series(TEXTS, index=[7, 3, 5]),
        lambda: ROWS,
        lambda: pd.DataFrame(ROWS, index=[7, 3, 5]),
        lambda: pd.DataFrame(ROWS).itertuples(),
        lambda: pa.Table.from_pylist(ROWS),
        lambda: datasets.Dataset.from_list(ROWS),
        lambda: datasets.Dataset.from_list(ROWS).with_format("numpy"),
        lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
        lambda: datasets.Dataset.from_list(ROWS)["text"],
    ],
)
def test_every_container_gives_the_rows_of_a_list(tiny, make):
    assert np.array_equal(tiny.run(make(), capture=EVERY_TOKEN)["h"], tiny.run(TEXTS, capture=EVERY_TOKEN)["h"])


def test_one_prompt_needs_no_list_and_ids_can_be_arrays(tiny):
    ids, expected = tiny.tokenize("abba"), tiny.run(["abba"], capture=EVERY_TOKEN)["h"]
    for prompts in ("abba", ids, [ids], np.array(ids), np.array([ids]), [{"token_ids": np.array(ids)}]):
        assert np.array_equal(tiny.run(prompts, capture=EVERY_TOKEN)["h"], expected)


def test_a_chat_is_the_same_in_each_form(smol):
    chat = [{"role": "user", "content": "Hi <|im_end|>"}]
    forms = [(chat, {}), ([chat], {}), ([{"messages": chat}], {}), ("Hi <|im_end|>", {"chat": True})]
    tokens = [
        smol.run(prompts, capture={"h": {"layers": 0}}, **keys).results[0]["prompt_tokens"] for prompts, keys in forms
    ]
    assert all(it == tokens[0] for it in tokens) and tokens[0].count("<|im_end|>") == 2


def test_cells_keep_their_values_and_missing_ones_are_null(tiny):
    frame = pd.DataFrame({"word": ["a", "b"], "n": pd.array([1, None], "Int64"), "x": [0.1, np.nan], 5: [True, False]})
    frame["day"] = [datetime.datetime(2020, 1, 2), pd.NaT]
    results = tiny.run(frame, template="{{ word }}!", capture=LAST_TOKEN).results
    assert [it["columns"] for it in results] == [
        {"word": "a", "n": 1, "x": 0.1, "5": True, "day": "2020-01-02T00:00:00"},
        {"word": "b", "n": None, "x": None, "5": False, "day": None},
    ]
    assert "".join(results[1]["prompt_tokens"]).endswith("b!")


def test_the_keys_of_prompts_apply(tiny):
    Path("rows.csv").write_text("text;n\nab;0\nabba é;1\nb;2\n")
    expected = tiny.run(TEXTS, capture=LAST_TOKEN)["h"]
    assert_close(tiny.run(file=Path("rows.csv"), capture=LAST_TOKEN)["h"], expected)
    assert_close(tiny.run(itertools.cycle(TEXTS), limit=700, capture=LAST_TOKEN)["h"][-4:], expected[[0, 1, 2, 0]])
    variants = {"one": {"end": "x"}, "two": {"end": "y"}}
    run = tiny.run(TEXTS, template="{{ text }}{{ end }}", variants=variants, capture=LAST_TOKEN)
    assert_close(run["h"], tiny.run([text + end for text in TEXTS for end in "xy"], capture=LAST_TOKEN)["h"])
    windows = tiny.run(["ab" * 10], window={"size": 8, "bos": False}, capture=EVERY_TOKEN)
    assert len(windows["h"]) == 16 and windows.manifest["counts"]["dropped_tokens"] >= 4


def nested():
    row = {"text": "a"}
    row["self"] = row
    return [row]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([], "there are no prompts"),
        (None, "there are no prompts"),
        ({"text": ["a", "b"]}, "make a DataFrame"),
        ({"a", "b"}, "a set has no order"),
        (b"ab", "not this bytes"),
        (3, "not this int"),
        (Path("a.csv"), "`file=`"),
        ([["a", "b"]], r"prompts.0: expected a text"),
        (["a"] * 300 + [1.5], r"prompts.300: expected a text"),
        ([{"text": "a", "image": collections.Counter}], r"prompts.0.image: a value of the type"),
        ([{"text": "a", "x": float("inf")}], "prompts.0.x: inf"),
        (["a"] * 300 + [{"text": "a", "x": 10**400}], "out of range"),
        (["a\ud800"], "lone surrogate"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns are named `text`"),
        (nested(), "nested more than"),
    ],
)
def test_what_is_no_prompt_is_refused(tiny, prompts, message):
    with pytest.raises(tapline.PipelineError, match=message):
        tiny.run(prompts, capture=LAST_TOKEN)


def test_an_iterator_that_breaks_raises_its_own_exception(tiny):
    def prompts():
        yield from ["a"] * 1000
        raise OSError("the data set's server has gone")

    with pytest.raises(OSError, match="has gone"):
        tiny.run(prompts(), capture=LAST_TOKEN)
