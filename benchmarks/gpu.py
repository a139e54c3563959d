"""ViT-B/16 on a GPU, with random weights and generated JPEGs: gpu.py [PICTURES]. No network.

The peer follows timm's inference.py: DataLoader workers, autocast and torch.compile.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import peers
import torch
from harness import VITCLI, WORK, compare, linked
from PIL import Image

MODEL = WORK / "random-vit-base"
WIDTH, DEPTH, HEADS = 768, 12, 12


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        linear = torch.nn.Linear
        self.norm1, self.norm2 = (torch.nn.LayerNorm(WIDTH, 1e-6) for _ in range(2))
        self.attn = torch.nn.ModuleDict(
            {"qkv": linear(WIDTH, 3 * WIDTH), "proj": linear(WIDTH, WIDTH)}
        )
        self.mlp = torch.nn.ModuleDict(
            {"fc1": linear(WIDTH, 4 * WIDTH), "fc2": linear(4 * WIDTH, WIDTH)}
        )

    def forward(self, x):
        q, k, v = self.attn.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.attn.proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp.fc2(torch.nn.functional.gelu(self.mlp.fc1(self.norm2(x))))


class Stock(torch.nn.Module):
    """A ViT of packaged layers under timm's tensor names, so that timm need not be installed."""

    def __init__(self):
        super().__init__()
        self.patch_embed = torch.nn.ModuleDict({"proj": torch.nn.Conv2d(3, WIDTH, 16, 16)})
        self.cls_token, self.pos_embed = (
            torch.nn.Parameter(torch.randn(1, n, WIDTH)) for n in (1, 197)
        )
        self.blocks = torch.nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm, self.head = torch.nn.LayerNorm(WIDTH, 1e-6), torch.nn.Linear(WIDTH, 1000)

    def forward(self, pixels):
        patches = self.patch_embed.proj(pixels / 127.5 - 1).flatten(2).mT
        x = torch.cat([self.cls_token.expand(len(pixels), -1, -1), patches], 1) + self.pos_embed
        return self.head(self.norm(self.blocks(x))[:, 0])


def stock_peer(device, compiles, folder):
    from safetensors.torch import load_file

    network = Stock()
    network.load_state_dict(load_file(MODEL / "model.safetensors"))
    network = torch.compile(network.to(device).eval(), disable=compiles != "compile")

    def load(path):
        image = Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    paths = sorted(Path(folder).iterdir())
    with torch.autocast(device, torch.bfloat16):
        vectors = peers.torch_loop(network, load, paths, 256, device, os.cpu_count())
        for path, vector in zip(paths, vectors, strict=True):
            peers.emit(path, vector)


def main(count, device):
    from safetensors.torch import save_file

    MODEL.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    save_file(Stock().state_dict(), MODEL / "model.safetensors")
    pixels = {
        "input_size": [3, 224, 224],
        "crop_mode": "squash",
        "crop_pct": 1.0,
        "mean": [0.5],
        "std": [0.5],
    }
    config = {"architecture": "vit_base_patch16_224", "pretrained_cfg": pixels}
    (MODEL / "config.json").write_text(json.dumps(config))
    chance, jpegs = np.random.default_rng(0), [MODEL / f"{n}.jpg" for n in range(min(count, 256))]
    for path in jpegs:
        Image.fromarray(chance.integers(0, 256, (47, 62, 3), np.uint8)).resize((500, 375)).save(
            path
        )
    ours = [*VITCLI, "classify", "-w", MODEL, "--device", device]
    commands = {
        "vitcli --dtype bfloat16": [*ours, "--dtype", "bfloat16"],
        "vitcli": ours,
        "autocast and compile": [sys.executable, __file__, "peer", device, "compile"],
        "autocast": [sys.executable, __file__, "peer", device, "eager"],
    }
    folder = linked("generated", [jpegs[index % len(jpegs)] for index in range(count)])
    warm = linked("generated-few", jpegs * 2)
    compare(f"ViT-B/16 on {device}", commands, folder, reference="vitcli", warm_with=warm)


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        stock_peer(*sys.argv[2:])
    elif torch.cuda.is_available():
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 25_600, "cuda")
    else:
        sys.exit("Not measured: there is no CUDA device.")
