"""Arrays as vectors, and functions."""

import threading

import numpy as np
import pytest
import tapline
from conftest import EVERY_TOKEN, LAST_TOKEN, TINY, assert_close, write_pipeline

PROMPTS = ["abab", "abab", "abba ab"]


def test_an_array_in_any_form_is_the_same_vector_as_its_file(tiny):
    vectors = np.random.default_rng(0).standard_normal((2, tiny.info["width"])).astype(np.float16)
    np.save("v.npy", vectors)

    def steered(vector, **keys):
        return tiny.run(PROMPTS, capture=EVERY_TOKEN, steer={"s": {"vector": vector, **keys}})["h"]

    expected = steered("v.npy", layers=[0, 2])
    for vector in (vectors, np.asfortranarray(vectors), vectors.astype(">f8"), vectors.tolist(), list(vectors)):
        assert np.array_equal(steered(vector, layers=(0, 2)), expected)
    assert np.array_equal(steered({0: vectors[0], np.int64(2): vectors[1]}), expected)
    assert not np.allclose(steered(vectors[::-1], layers=[0, 2]), expected)


def test_a_function_is_told_where_each_row_is_from_and_no_row_is_shared(tiny):
    seen = {}

    def note(rows, at):
        assert (at.point, threading.current_thread()) == ("mlp_out", threading.main_thread())
        for row, *place in zip(rows, at.prompt, at.position, at.token_id, at.generated, strict=True):
            assert seen.setdefault((at.layer, *place), row) is row
        return rows

    capture = {"h": {"point": "mlp_out", "layers": [0, 1], "tokens": "all"}}
    steer = {"s": {"point": "mlp_out", "layers": [0, 1], "call": note}}
    run = tiny.run(PROMPTS, capture=capture, steer=steer, generate={"max_tokens": 3})
    for line, frame in zip(run.index("h"), run["h"], strict=True):
        place = (line["prompt"], line["position"], line["token_id"], line["phase"] == "generated")
        assert all(np.array_equal(seen.pop((layer, *place)), frame[layer]) for layer in (0, 1))
    assert not seen


def test_equal_prompts_can_be_treated_differently_and_share_what_comes_before(tiny):
    ones, scales = np.ones(tiny.info["width"]), np.array([0.0, 1.0, -2.0])
    steer = {"s": {"layers": 0, "tokens": "last", "call": lambda rows, at: rows + scales[at.prompt, None]}}
    run = tiny.run(["abbaab"] * 3, capture=LAST_TOKEN, steer=steer)
    for frame, scale in zip(run["h"], scales, strict=True):
        steer = {"s": {"layers": 0, "tokens": "last", "vector": ones, "scale": scale}}
        assert_close(frame, tiny.run("abbaab", capture=LAST_TOKEN, steer=steer)["h"][0])
    assert run.manifest["counts"]["decoded_tokens"] == len(tiny.tokenize("abbaab")) + 2


def test_vectors_and_functions_apply_in_the_order_written(tiny):
    capture, ones = {"h": {"layers": 1, "tokens": "prompt"}}, np.ones(tiny.info["width"])
    add, double = {"layers": 1, "vector": ones}, {"layers": 1, "tokens": "last", "call": lambda rows, _: rows * 2}
    plain = tiny.run("abba", capture=capture)["h"]
    for steer, last in (({"a": add, "b": double}, 2 * plain[-1] + 2), ({"b": double, "a": add}, 2 * plain[-1] + 1)):
        assert_close(tiny.run("abba", capture=capture, steer=steer)["h"], [*(plain[:-1] + 1), last])


@pytest.mark.parametrize("error", [ZeroDivisionError("mine"), StopIteration(), KeyboardInterrupt(), SystemExit(3)])
def test_its_exception_comes_out_as_itself_and_the_model_goes_on(tiny, error):
    def fail(rows, at):
        raise error

    expected = tiny.run(PROMPTS, capture=EVERY_TOKEN)["h"]
    with pytest.raises(type(error)) as caught:
        tiny.run(PROMPTS, capture=EVERY_TOKEN, steer={"s": {"layers": 1, "call": fail}})
    assert caught.value is error and caught.traceback[-1].name == "fail"
    assert_close(tiny.run(PROMPTS, capture=EVERY_TOKEN)["h"], expected)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda rows, _: None, tapline.PipelineError, "is None; return the rows"),
        (lambda rows, _: rows[0], tapline.PipelineError, "has the shape"),
        (lambda rows, _: rows.T, tapline.PipelineError, "has the shape"),
        (lambda rows, _: "rows", tapline.PipelineError, "expected an array of real numbers, not str"),
        (lambda rows, at: rows * np.where(at.position == 2, np.nan, 1)[:, None], tapline.RunError, "token 2: .* NaN"),
    ],
)
def test_what_is_no_replacement_is_refused(tiny, function, kind, message):
    with pytest.raises(kind, match=message):
        tiny.run("abba", capture=EVERY_TOKEN, steer={"s": {"layers": 1, "call": function}})


def test_a_function_can_run_the_model_itself(tiny):
    capture = {"h": {"layers": [0, 2], "tokens": "prompt"}}
    steer = {"s": {"layers": 0, "call": lambda rows, at: tiny.run("baab", capture=capture)["h"][at.position, 0]}}
    assert_close(tiny.run("abba", capture=capture, steer=steer)["h"], tiny.run("baab", capture=capture)["h"])


def test_a_function_steers_a_run_into_a_folder_and_is_on_its_record(tiny):
    def halve(rows, at):
        return rows / 2

    write_pipeline({"capture": EVERY_TOKEN, "prompts": {"items": PROMPTS}, "steer": {"s": {"layers": 1}}})
    run = tapline.run("pipeline.yaml", set={"steer.s.call": halve}, verify=3)
    assert_close(run["h"][:, 1], tiny.run(PROMPTS, capture=EVERY_TOKEN)["h"][:, 1] / 2)
    assert run.manifest["pipeline"]["steer"]["s"]["call"] == "halve" and run.manifest["verified"]["passed"]


@pytest.mark.parametrize("point", ["attn_q", "attn_k", "attn_v", "attn_z", "mlp_act"])
def test_a_function_gets_an_inner_point_as_a_capture_has_it(smol, point):
    part, seen = {"units": [5, 2]} if point == "mlp_act" else {"heads": [2, 0]}, []
    place, vector = (
        {"point": point, "layers": 3, "tokens": "prompt"} | part,
        np.arange(2 if "units" in part else 128) / 9,
    )

    def add(rows, at):
        seen.append(rows.copy())
        return rows + vector

    called = smol.run("A short prompt", capture=LAST_TOKEN, steer={"s": place | {"call": add}})
    assert_close(seen[0], smol.run("A short prompt", capture={"x": place})["x"][:, 0])
    assert len(seen) == 1
    assert_close(
        called["h"], smol.run("A short prompt", capture=LAST_TOKEN, steer={"s": place | {"vector": vector}})["h"]
    )


def test_a_patch_takes_its_mean_from_the_prompts_that_are_given_and_a_feature_names_its_sae(tiny):
    patch = {"from": "mean", "each": "layer", "tokens": "last", "metric": "kl"}
    run = tiny.run(iter(PROMPTS), patch=patch)
    assert run["patch"].shape == (3, 3, 1) and run["patch"][:, 1:].min() > 0
    assert run.results[0]["patch"] == {"base": 0, "source": None}
    assert tiny.run(PROMPTS[:1], patch=patch)["patch"].max() < 1e-5
    with pytest.raises(tapline.PipelineError, match="needs the whole input"):
        list(tiny.stream(PROMPTS, patch=patch))

    sae = TINY.with_name("sae.npz")
    vectors = [{"sae": sae, "feature": 2}, np.load(sae)["W_dec"][2]]
    rows = [tiny.run(PROMPTS, capture=LAST_TOKEN, steer={"s": {"vector": it, "layers": 1}})["h"] for it in vectors]
    assert np.array_equal(*rows)
