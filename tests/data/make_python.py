"""Writes the folder `python`: the same tensors in each way that PyTorch and NumPy save them, and files that must be refused."""

import argparse
import json
import os
import pathlib

import numpy as np
import torch
from safetensors.torch import save_file

folder = pathlib.Path(__file__).with_name("python")
folder.mkdir(exist_ok=True)
torch.manual_seed(0)
base = torch.randn(3, 4, 2)
tensors = {
    "whole": base,
    "part": base[1:, 1],
    "turned": base.permute(2, 0, 1),
    "repeated": base[0, 0].expand(3, 2),
    "half": base.half()[2],
    "flags": base[0] > 0,
    "count": torch.tensor(7),
    "none": torch.zeros(0, 2, dtype=torch.int16),
    "wide": torch.tensor([1, 60000]).to(torch.uint16),
}
save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "expected.safetensors")
torch.save(tensors, folder / "zip.pt")
torch.save(tensors, folder / "protocol4.pth", pickle_protocol=4)
torch.save(tensors, folder / "old.bin", _use_new_zipfile_serialization=False)
arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
np.savez(folder / "plain.npz", **arrays)
foreign = {name: np.array(array, array.dtype.newbyteorder(">"), order="F") for name, array in arrays.items()}
np.savez_compressed(folder / "foreign.npz", **foreign)
np.save(folder / "one.npy", arrays["whole"])
shards = {name: f"shard{at % 2}.bin" for at, name in enumerate(tensors)}
for shard in set(shards.values()):
    torch.save({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
(folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))


class Command:
    def __reduce__(self) -> tuple[object, tuple[str]]:
        return os.mkdir, ("made_by_a_pickle",)


layer = torch.nn.Linear(2, 1).bfloat16()
extras = {"epoch": 3, "losses": [0.5, -2.0], "note": "best", "options": argparse.Namespace(rate=0.1), "command": Command()}
torch.save({"model": layer.state_dict(), "bias": layer.bias} | extras, folder / "nested.pt")
torch.save(layer, folder / "module.pt")
torch.save({"z": torch.zeros(1, dtype=torch.complex64)}, folder / "complex.pt")
cycle: list[object] = []
cycle.append(cycle)
torch.save(cycle, folder / "cycle.pt")
np.save(folder / "objects.npy", np.array([{}]))
