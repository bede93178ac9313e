"""What the scripts of this folder share. Each takes a host's URL as its first argument."""

import sys
from typing import Any

import openai

url = sys.argv[1]
client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def refusal(call: Any, **fields: Any) -> openai.BadRequestError:
    try:
        call(**fields)
    except openai.BadRequestError as error:
        return error
    raise AssertionError(f"{fields} was accepted")


def refused(call: Any, **fields: Any) -> str:
    return refusal(call, **fields).param


def post(route: str, **body: Any) -> Any:
    return client.post(f"{url}{route}", body=body, cast_to=object)


def prompt_of(model: str, **fields: Any) -> str:
    """The text that the model would see of a chat request."""
    return post("/detokenize", model=model, tokens=post("/tokenize", model=model, **fields)["tokens"])["prompt"]


def run_checks(names: dict[str, Any]) -> None:
    for name, check in list(names.items()):
        if name.startswith("check_"):
            check()
    print("all checks passed")
