"""harness_requests.py OUT: saves some requests of lm-evaluation-harness with its Transformers backend's answers.

This made harness.json, which tests/clients/harness.py compares the host with.
"""

import json
import sys
from pathlib import Path

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedTokenizerFast

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "The ferry left Leith at dawn, and by noon the coast was gone. Nobody spoke of the cargo. "
ENDED = "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\n"
REQUESTS = {
    "loglikelihood": [
        ["The capital of France is", " Paris"],
        ["The capital of France is", " the city of Lyon"],
        ["The opposite of hot is ", "cold"],
        ["Water freezes at\n", "0 °C 🔥"],
        ["", "Once upon a time"],
        [STORY * 20, "The ferry left"],
        # The token that the model generates after this one ends its answer.
        [ENDED, "Yes, I am ready to help you with your writing needs. What can I help you with today?"],
    ],
    "loglikelihood_rolling": [[STORY * 2]],
    "generate_until": [
        ["One, two, three,", {"until": [" seven"], "max_gen_toks": 20}],
        ["Q: What is the capital of Italy?\nA:", {"until": ["\n"], "max_gen_toks": 12, "do_sample": False}],
    ],
}

# Transformers 5 would override SmolLM2's tokenizer.json; see docs/models.md.
tokenizer = PreTrainedTokenizerFast.from_pretrained(NAME)
model = HFLM(NAME, tokenizer=tokenizer, dtype="float32", device="cpu")
saved = {}
for kind, requests in REQUESTS.items():
    answers = getattr(model, kind)([Instance(kind, {}, tuple(arguments), 0) for arguments in requests])
    saved[kind] = {"requests": requests, "answers": answers}
Path(sys.argv[1]).write_text(json.dumps(saved) + "\n")
