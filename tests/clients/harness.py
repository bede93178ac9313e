"""lm-evaluation-harness against a host, and against its Transformers backend. Run by tests/it/host/clients.rs."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from checks import client, run_checks, url
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

reference = json.loads(Path(sys.argv[2]).read_text())


def answers(model: Any, kind: str, requests: list[Any]) -> Any:
    return getattr(model, kind)([Instance(kind, {}, tuple(arguments), 0) for arguments in requests])


def check_completions() -> None:
    for settings in [{}, {"batch_size": 4, "num_concurrent": 2}]:
        model = LocalCompletionsAPI(model="smol", base_url=f"{url}/v1/completions", **settings)
        for kind, case in reference.items():
            found = answers(model, kind, case["requests"])
            if kind == "generate_until":
                assert found == case["answers"], found
            else:
                error = np.abs(np.array(found, float) - np.array(case["answers"], float)).max()
                print(f"{kind}: {error:.1e}", file=sys.stderr)
                assert error < 2e-3, found


def check_chat_completions() -> None:
    model = LocalChatCompletion(model="smol", base_url=f"{url}/v1/chat/completions")
    messages = [{"role": "user", "content": "Name a colour."}]
    [found] = answers(
        model, "generate_until", [[model.apply_chat_template(messages), {"until": ["\n"], "max_gen_toks": 9}]]
    )
    expected = client.chat.completions.create(model="smol", messages=messages, max_tokens=9, stop="\n")
    assert found and found == expected.choices[0].message.content


run_checks(globals())
