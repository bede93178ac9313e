"""Writes tests/fixtures/pickles: one state dict in both of PyTorch's formats, and its values in safetensors."""

from pathlib import Path

import torch
from safetensors.torch import save_file

folder = Path(__file__).parent.parent / "fixtures" / "pickles"
folder.mkdir(exist_ok=True)
torch.manual_seed(0)
state = torch.nn.Linear(4, 3).state_dict()
weight = state["weight"]
state.update(
    tied=weight,
    transposed=weight.T,
    part=weight[1:, 1::2],
    parameter=torch.nn.Parameter(weight.half()),
    buffer=torch.nn.Buffer(torch.ones(2)),
    scalar=torch.tensor(-1e4, dtype=torch.bfloat16),
    mask=weight > 0,
    byte_mask=(weight > 0).to(torch.uint8),
    positions=torch.arange(5).expand(2, -1),
    empty=torch.zeros(0, 3),
    eight_bits=weight.to(torch.float8_e4m3fn),
)
torch.save(state, folder / "zip.bin")
torch.save(state, folder / "legacy.bin", _use_new_zipfile_serialization=False)
save_file({name: value.detach().contiguous().clone() for name, value in state.items()}, folder / "expected.safetensors")
