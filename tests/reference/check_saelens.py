"""check_saelens.py TAPLINE: SAELens saves SAEs of each kind for GPT-2, and encodes TransformerLens's rows with them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

TEXT = "When Mary and John went to the store, John gave a drink to"
HOOK = "blocks.8.hook_resid_pre"
KINDS = {
    "Standard": [{}, {"apply_b_dec_to_input": False}, {"normalize_activations": "constant_norm_rescale"}],
    "JumpReLU": [{}],
    "Gated": [{}],
    "TopK": [
        {"k": 20},
        {"k": 20, "rescale_acts_by_decoder_norm": True},
        {"k": 9, "normalize_activations": "layer_norm"},
    ],
}

torch.set_grad_enabled(False)
torch.manual_seed(0)
saes = {}
for kind, variants in KINDS.items():
    for number, settings in enumerate(variants):
        metadata = SAEMetadata(hook_name=HOOK, model_from_pretrained_kwargs={"center_writing_weights": True})
        config = getattr(sae_lens, f"{kind}SAEConfig")(d_in=768, d_sae=1000, metadata=metadata, **settings)
        sae = saes[f"{kind}{number}"] = getattr(sae_lens, f"{kind}SAE")(config)
        for name, values in sae.named_parameters():
            values.copy_(torch.rand_like(values) if name == "threshold" else 0.1 * torch.randn_like(values))
        sae.save_model(f"{kind}{number}")

captures = {name: {"layers": 7, "tokens": "prompt", "readout": {"sae": {"source": name}}} for name in saes}
model = {"source": "hf:openai-community/gpt2", "weights": "f32"}
Path("p.yaml").write_text(json.dumps({"model": model, "prompts": {"items": [TEXT]}, "capture": captures}))
subprocess.run([sys.argv[1], "run", "p.yaml", "--out", "run"], check=True)
ids = json.loads(Path("run/results.jsonl").read_text())["prompt_token_ids"]
metrics = json.loads(Path("run/manifest.json").read_text())["metrics"]

lens = sae_lens.load_model.load_model(
    "TransformerBridge", "openai-community/gpt2", "cpu", {"center_writing_weights": True}
)
cache = lens.run_with_cache(torch.tensor([ids]))[1]
rows = cache[HOOK][0]
for name in saes:
    sae, found = sae_lens.SAE.load_from_disk(name), np.load(f"run/{name}.npy")[:, 0]
    errors = [
        np.linalg.norm(found - features, axis=1) / np.linalg.norm(features, axis=1)
        for features in (sae.encode(it).numpy() for it in (cache["blocks.7.hook_resid_pre"][0], rows))
    ]
    explained = 1 - (sae(rows) - rows).square().sum() / (rows - rows.mean(0)).square().sum()
    print(f"{name}: {errors[1].max():.1e}")
    assert errors[1].max() < 5e-3 < np.median(errors[0])
    assert np.isclose(metrics[f"{name}.l0"], (sae.encode(rows) > 0).sum(1).float().mean(), rtol=1e-3)
    assert np.isclose(metrics[f"{name}.explained_variance"], explained, rtol=5e-3)
