"""The peers for scores, read-outs and patching: lm-evaluation-harness and TransformerLens, on GPT-2 in f32."""

import functools
import time
from typing import Any

import numpy as np
import timing
import torch
from transformers import AutoModelForCausalLM

GPT2 = "openai-community/gpt2"


@functools.cache
def harness(batch_size: int) -> Any:
    from lm_eval.models.huggingface import HFLM

    return HFLM(GPT2, dtype="float32", device="cpu", batch_size=batch_size)


@functools.cache
def hooked() -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    with torch.inference_mode(False):
        model = TransformerBridge.boot_transformers(GPT2, device="cpu")
        model.enable_compatibility_mode(no_processing=True, disable_warnings=True)
        return model


@functools.cache
def plain() -> Any:
    return AutoModelForCausalLM.from_pretrained(GPT2).eval()


def choices(pairs: list[tuple[str, str]], batch_size: int, out: str) -> dict[str, Any]:
    """The log-probability of each pair's second text after its first."""
    from lm_eval.api.instance import Instance

    model = harness(batch_size)
    requests = [Instance("loglikelihood", {}, tuple(pair), index) for index, pair in enumerate(pairs)]
    clock = time.perf_counter()
    found = model.loglikelihood(requests, disable_tqdm=True)
    seconds = time.perf_counter() - clock
    np.save(out, np.array([[logprob] for logprob, _ in found], np.float32))
    return {"seconds": seconds}


def lens(prompts: list[list[int]], top: int, of: list[int], out: str) -> dict[str, Any]:
    """At every layer and token of prompts of one length, the `top` logits, or else those `of` some tokens."""
    model, rows = hooked(), []
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]
    matrix = model.W_U[:, of] if of else model.W_U
    clock = time.perf_counter()
    for batch in torch.tensor(prompts).split(8):
        cache = model.run_with_cache(batch, names_filter=names, stop_at_layer=model.cfg.n_layers)[1]
        logits = (model.ln_final(cache[name]) @ matrix for name in names)
        rows.append(torch.stack([it.topk(top).values if top else it for it in logits], dim=2).flatten(0, 2))
    seconds = time.perf_counter() - clock
    np.save(out, torch.cat(rows).numpy())
    return {"seconds": seconds}


def patch(peer: str, pairs: Any, named: Any, each: str, layers: list[int], out: str) -> dict[str, Any]:
    """Some layers of a grid, as the mean logit difference over the prompts by layer and cell."""
    if peer == "hooks":
        seconds, grid = timing.patch(plain(), pairs, named, each, layers)
        np.save(out, grid.mean(0))
        return {"seconds": seconds}

    import pandas as pd
    from transformer_lens import patching

    model, (prompts, sources) = hooked(), torch.tensor(pairs)
    name, setter, axis, count = {
        "token": ("resid_pre", patching.layer_pos_patch_setter, "pos", prompts.shape[1]),
        "head": ("z", patching.layer_head_vector_patch_setter, "head", model.cfg.n_heads),
    }[each]
    cells = pd.DataFrame([(layer, cell) for layer in layers for cell in range(count)], columns=["layer", axis])

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return -logits[:, -1].gather(1, torch.tensor(named)).diff().mean()

    cache, clock = model.run_with_cache(sources)[1], time.perf_counter()
    grid = patching.generic_activation_patch(model, prompts, cache, metric, setter, name, index_df=cells)
    seconds = time.perf_counter() - clock
    np.save(out, grid.reshape(len(layers), count).numpy())
    return {"seconds": seconds}
