"""Prints what Transformers makes of clean chats with the public templates that the package `trl` ships."""

import importlib.metadata
import json
import sys
from collections.abc import Iterator

from transformers.utils.chat_template_utils import render_jinja_template


def render(source: str, case: dict) -> str | None:
    messages = case["messages"]
    variables = {"bos_token": "<s>", "eos_token": "</s>", "tools": case.get("tools"), "add_generation_prompt": True}
    try:
        return render_jinja_template([messages], chat_template=source, **variables)[0][0]
    except Exception:
        return None


def forms(case: dict) -> Iterator[dict]:
    """The chat as it is, and then as those templates want it that show nothing of that or fail."""
    for as_parts in False, True:
        for as_text in False, True:
            for as_null in False, True:
                form = json.loads(json.dumps(case))
                for message in form["messages"]:
                    for call in message.get("tool_calls", []) if as_text else []:
                        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
                    if as_null and message["content"] == "":
                        message["content"] = None
                    elif as_parts:
                        message["content"] = [{"type": "text", "text": message["content"]}]
                yield form


def expected(source: str, case: dict) -> str | None:
    """None if no form of the chat shows all of its words."""
    texts = (render(source, form) for form in forms(case))
    return next((it for it in texts if it and all(word in it for word in case["shows"]) and "{'port'" not in it), None)


cases = json.loads(sys.argv[1])
folder = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
paths = sorted(path for path in folder.glob("*.jinja") if "_training" not in path.name)
print(json.dumps({str(path): [expected(path.read_text(), case) for case in cases] for path in paths}))
