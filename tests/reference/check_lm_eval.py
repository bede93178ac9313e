"""check_lm_eval.py TAPLINE: lm-evaluation-harness runs a task of four choices, and tapline scores the same texts."""

import json
import subprocess
import sys
from pathlib import Path

import lm_eval
import numpy as np
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedTokenizerFast

QUESTIONS = [
    ("The capital of France is", ["Paris", "the city of Lyon", "Rome", "a"], 0),
    ("Two plus two equals", ["five", "4", "twenty-two", "fish"], 1),
    ("Cats say", ["woof, woof", "moo", "meow", "¡olé!"], 2),
    ("Water freezes at\n", ["100 °C", "noon", "home", "0 degrees Celsius"], 3),
    ("The opposite of hot is ", ["cold", "not unlike a summer's day", "warm", "🔥"], 0),
    ('He said: "', ['yes"', "\n", '"', "no"], 0),
]
rows = [{"text": text, "all": choices, "label": label} for text, choices, label in QUESTIONS]
Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
task = {
    "task": "own",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "datasets"},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "all",
    "doc_to_target": "label",
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
}

for number, name in enumerate(
    ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"]
):
    # Transformers 5 would override SmolLM2's tokenizer.json; see docs/models.md.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name, eos_token="<|endoftext|>")
    harness = HFLM(name, tokenizer=tokenizer, dtype="float32", device="cpu")
    theirs = lm_eval.simple_evaluate(harness, tasks=[task], bootstrap_iters=0)
    score = {"choices": [f" {{{{ all[{index}] }}}}" for index in range(4)], "correct": "{{ label }}"}
    keys = {"model": {"source": f"hf:{name}", "weights": "f32"}, "prompts": {"file": "rows.jsonl"}, "score": score}
    Path("p.yaml").write_text(json.dumps(keys))
    subprocess.run([sys.argv[1], "run", "p.yaml", "--out", f"run{number}"], check=True)
    results = map(json.loads, Path(f"run{number}/results.jsonl").read_text().splitlines())
    found = np.array([[[it["logprob"], it["greedy"]] for it in result["score"]["choices"]] for result in results])
    expected = np.array([sample["filtered_resps"] for sample in theirs["samples"]["own"]], float)
    print(f"{name}: {np.abs(found - expected).max():.1e}")
    assert np.abs(found - expected).max() < 5e-3 < np.median(np.abs(found - np.roll(expected, 1, 1))[..., 0])
    metrics = json.loads(Path(f"run{number}/manifest.json").read_text())["metrics"]
    own = theirs["results"]["own"]
    assert np.allclose([metrics["accuracy"], metrics["accuracy_norm"]], [own["acc,none"], own["acc_norm,none"]])
