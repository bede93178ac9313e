"""Steers at every point with tapline and with Transformers' hooks, in one process, and prints each worst error."""

import json

import numpy as np
import tapline
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)
ours = tapline.load(f"hf:{NAME}", weights="f32")
theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).model
prompts = [ours.tokenize(text) for text in ("The sea is deep and salty.", "The sea is deep and cold today.")]
vector = torch.randn(576, generator=torch.Generator().manual_seed(0))


def hook(point, layer, change):
    """Registers hooks that replace the rows of all tokens but the first, and returns their handles."""

    def apply(states):
        return torch.cat([states[:, :1], change(states[0, 1:])[None]], dim=1)

    def after(_module, _inputs, output):
        return (apply(output[0]), *output[1:]) if isinstance(output, tuple) else apply(output)

    block, before = theirs.layers[layer or 0], []
    if point == "resid_pre":
        return [block.register_forward_pre_hook(lambda _module, inputs: (apply(inputs[0]), *inputs[1:]))]
    if point == "resid_mid":
        # No module gives this sum, so attention's output makes up the difference.
        def mend(_module, _inputs, output):
            return (apply(before[-1] + output[0]) - before[-1], *output[1:])

        keep = block.register_forward_pre_hook(lambda _module, inputs: before.append(inputs[0]))
        return [keep, block.self_attn.register_forward_hook(mend)]
    modules = {"embed": theirs.embed_tokens, "final_norm": theirs.norm, "resid_post": block}
    return [(modules | {"attn_out": block.self_attn, "mlp_out": block.mlp})[point].register_forward_hook(after)]


def expected(point, layer, change):
    rows = []
    for number, ids in enumerate(prompts):
        handles = hook(point, layer, lambda states, number=number: change(states, torch.tensor([number])))
        rows.append(theirs(torch.tensor([ids])).last_hidden_state[0, 1:])
        for handle in handles:
            handle.remove()
    return torch.cat(rows)


def twist(rows, prompt):
    """It is not linear, and differs from prompt to prompt."""
    return rows.roll(1, -1) * (prompt[:, None] + 1) + rows.tanh()


def found(**steering):
    tokens = {"positions": {"from": 1}}
    capture = {"h": {"point": "final_norm", "tokens": tokens}}
    array = ours.run(prompts, capture=capture, steer={"s": steering | {"tokens": tokens}} if steering else {})["h"]
    tensor = torch.from_numpy(array)
    assert tensor.data_ptr() == array.ctypes.data
    return tensor[:, 0]


def errors(rows, reference):
    return (rows - reference).norm(dim=1) / reference.norm(dim=1)


plain, worst = found(), {}
blocks = [(it, layer) for it in ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post") for layer in (7, 29)]
for point, layer in [("embed", None), ("final_norm", None), ("resid_pre", 0), ("mlp_out", 0), *blocks]:
    cases = {
        "vector": ({"vector": vector, "scale": 2}, lambda rows, _: rows + 2 * vector),
        "call": ({"call": lambda rows, at: twist(torch.from_numpy(rows), torch.from_numpy(at.prompt))}, twist),
    }
    for name, (keys, change) in cases.items():
        reference = expected(point, layer, change)
        worst[f"{name} at {point} {layer}"] = float(errors(found(point=point, layers=layer, **keys), reference).max())
        assert errors(plain, reference).min() > 5e-3, (name, point, layer)

assert np.array_equal(ours.weight("token_embd.weight"), theirs.embed_tokens.weight.numpy())
assert np.array_equal(ours.weight("blk.3.ffn_down.weight"), theirs.layers[3].mlp.down_proj.weight.numpy())
print(json.dumps(worst))
