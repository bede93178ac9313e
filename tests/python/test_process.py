"""Threads, signals, forks and exits."""

import os
import pty
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tapline
from conftest import EVERY_TOKEN, LAST_TOKEN, SMOL, assert_close, python, write_pipeline

# One pass of 2,000 tokens through every layer, which takes seconds.
LONG = {"prompts": [list(range(1000, 3000))], "capture": LAST_TOKEN, "session": {"ubatch": 2048}}


def test_threads_share_a_model(tiny):
    def rows(number):
        steer = {"s": {"layers": 0, "call": lambda rows, _: rows + number}}
        return tiny.run(f"{number:b}" * 5, capture=EVERY_TOKEN, steer=steer)["h"]

    with ThreadPoolExecutor(4) as threads:
        for number, found in enumerate(threads.map(rows, range(60))):
            assert_close(found, rows(number))


def test_python_runs_while_the_model_decodes(smol):
    began, reached_end = threading.Event(), threading.Event()
    steer = {
        "first": {"layers": 0, "tokens": "last", "call": lambda rows, _: began.set() or rows},
        "last": {"layers": -1, "tokens": "last", "call": lambda rows, _: reached_end.set() or rows},
    }
    thread = threading.Thread(target=lambda: smol.run([list(range(1000, 1400))], capture=LAST_TOKEN, steer=steer))
    thread.start()
    assert began.wait(60)
    # Each turn gives up the GIL and needs it back.
    turns = sum(1 for _ in iter(lambda: reached_end.wait(0.001), True))
    thread.join()
    assert turns > 20


def test_ctrl_c_gives_up_the_pass_under_way_and_the_model_goes_on(smol):
    expected = smol.run("The sea", capture=LAST_TOKEN, session=LONG["session"])["h"]

    def interrupt_soon(rows, _):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        return rows

    with pytest.raises(KeyboardInterrupt):
        smol.run(**LONG, steer={"s": {"layers": 0, "tokens": "last", "call": interrupt_soon}})
    # A job that had to finish its pass would still be at it.
    assert not tapline._jobs._unfinished
    assert_close(smol.run("The sea", capture=LAST_TOKEN, session=LONG["session"])["h"], expected)


def test_an_interrupted_run_says_how_to_resume_it(tiny):
    def keep(rows, at):
        if at.prompt.max() > 2100 and not Path("interrupted").exists():
            Path("interrupted").touch()
            signal.raise_signal(signal.SIGINT)
        return rows

    keys = {"prompts": [f"{number:b}" for number in range(2500)], "capture": LAST_TOKEN}
    steer = {"s": {"layers": 0, "call": keep}}
    with pytest.raises(KeyboardInterrupt, match="pass out='run', resume=True$"):
        tiny.run(**keys, steer=steer, out="run")
    with pytest.warns(tapline.TaplineWarning, match="whether a `call` has changed"):
        assert_close(tiny.run(**keys, steer=steer, out="run", resume=True)["h"], tiny.run(**keys)["h"])


def test_after_a_fork_running_is_an_error_and_reading_works():
    script = """
        import multiprocessing, os, sys, warnings
        import tapline
        warnings.simplefilter("ignore", DeprecationWarning)
        keys = {"capture": {"h": {"layers": 0}}}

        def in_child(work):
            if (child := os.fork()) == 0:
                work()
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def refused():
            for work in (lambda: model.run("a", **keys), lambda: tapline.load(TINY), lambda: next(stream)):
                try:
                    work()
                except tapline.RunError as error:
                    print("spawn" in str(error), flush=True)
            print(tapline.open("run")["h"].shape[0], model.decode(model.tokenize("a", add_special=False)), flush=True)

        in_child(lambda: print(len(tapline.load(TINY).run("a", **keys).results), flush=True))
        model = tapline.load(TINY)
        model.run("a", out="run", **keys)
        stream = model.stream(["a"] * 9, batch_size=1, **keys)
        next(stream)
        in_child(refused)
        print(len(list(stream)))
    """
    assert python(script).split() == ["1", "True", "True", "True", "1", "a", "8"]


@pytest.mark.parametrize(
    "ending",
    [
        "stream = model.stream_tokens('Once', generate={'max_tokens': 900}); next(stream)",
        "stream = model.stream(['Once'] * 99, capture={'h': {'layers': 0}}, batch_size=1); next(stream)",
        f"threading.Thread(target=ignoring_errors, args=[{LONG!r}], daemon=True).start(); time.sleep(0.5)",
        "model.cycle = model; model.run('Once', generate={'max_tokens': 1})",
    ],
    ids=["tokens", "batches", "daemon", "cycle"],
)
def test_python_exits_cleanly_in_the_middle_of_a_job_and_frees_the_model(ending):
    script = f"""
        import contextlib, os, threading, time
        import tapline
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
        model = tapline.load(SMOL)
        def ignoring_errors(keys):
            with contextlib.suppress(tapline.RunError):
                model.run(**keys)
        {ending}
    """
    python(script, TAPLINE_LOG="tapline=debug")
    assert "freed a model" in Path("log").read_text() and "Traceback" not in Path("log").read_text()


def test_a_terminal_gets_a_bar_for_a_long_job_only():
    script = f"""
import sys, time, tapline
model = tapline.load({SMOL!r}, progress=False)
steer = {{"s": {{"layers": 0, "call": lambda rows, _: time.sleep(0.3) or rows}}}}
keys = dict(capture={{"h": {{"layers": 0}}}}, session={{"sequences": 1}})
model.run(list("abcd"), steer=steer, progress=False, **keys)
print("quiet", end="", file=sys.stderr)
model.run(list("abcde"), steer=steer, **keys)
"""
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=theirs, check=True, timeout=600)
    shown = os.read(ours, 1 << 16).decode()
    assert shown.startswith("quiet\r") and "##-" in shown and "/5 prompts" in shown and shown.endswith("\r\x1b[K")


def test_the_command_is_interrupted_as_the_rust_one_is():
    keys = {"prompts": {"items": ["ab"] * 99}, "session": {"sequences": 1}, "generate": {"max_tokens": 900}}
    write_pipeline(keys | {"model": {"source": SMOL}})
    process = subprocess.Popen(["tapline", "run", "pipeline.yaml", "--out", "run"], stderr=subprocess.PIPE, text=True)
    while not Path("run.partial/results.jsonl").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "the run was interrupted" in process.communicate(timeout=60)[1] and process.returncode == 1
