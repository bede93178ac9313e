"""Inspect runs an evaluation in which the model calls a tool and then answers. Run by tests/it/host/clients.rs."""

import os
from typing import Any, Literal

from checks import run_checks, url
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolFunction, tool

os.environ.update(OPENAI_API_KEY="unused", TAPLINE_API_KEY="unused", XDG_DATA_HOME=os.getcwd())
PROVIDERS = [("openai/smol", {}), ("openai/smol", {"responses_api": True}), ("openai-api/tapline/smol", {})]


@tool
def tide() -> Any:
    async def execute(port: Literal["Leith", "Oban"]) -> str:
        """Tells the time of high water.

        Args:
            port: The port.
        """
        return f"High water at {port} is at 14:07."

    return execute


def run(model: str, arguments: dict[str, Any], sample: Sample, solver: Any, **settings: Any) -> Any:
    task = Task(dataset=[sample], solver=solver, scorer=includes())
    [log] = eval(task, model=model, model_base_url=f"{url}/v1", model_args=arguments, display="none", **settings)
    assert log.status == "success", log.error
    return log


def check_a_question() -> None:
    for model, arguments in PROVIDERS:
        log = run(model, arguments, Sample(input="What is the capital of France?", target="Paris"), generate())
        assert log.results.scores[0].metrics["accuracy"].value == 1


def check_an_agent() -> None:
    solver = [use_tools(tide(), tool_choice=ToolFunction(name="tide")), generate()]
    for model, arguments in PROVIDERS:
        sample = Sample(input="When is high water at Leith?", target="14:07")
        messages = run(model, arguments, sample, solver, max_tokens=60, message_limit=5).samples[0].messages
        assert [message.role for message in messages[:4]] == ["user", "assistant", "tool", "assistant"], messages
        assert messages[2].error is None and "14:07" in messages[2].text


def check_a_prompt_that_is_too_long() -> None:
    for model, arguments in PROVIDERS:
        log = run(model, arguments, Sample(input="word " * 9000, target="a"), generate())
        assert log.samples[0].output.stop_reason == "model_length"


run_checks(globals())
