"""Records timm's logits for tests that run without it: `make timm-logits`."""

import json
from pathlib import Path

import timm
import torch
from PIL import Image
from support import smooth_picture

NAMES = [f"timm/vit_{size}_patch16_224.augreg_in21k_ft_in1k" for size in ("tiny", "small")]
EVERY = 20


@torch.no_grad()
def logits(name: str, picture: Image.Image) -> list[float]:
    network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return [round(value, 5) for value in network(transform(picture)[None])[0, ::EVERY].tolist()]


if __name__ == "__main__":
    recorded = {name: logits(name, smooth_picture(2, 333, 500)) for name in NAMES}
    Path(__file__).with_name("logits.json").write_text(json.dumps(recorded) + "\n")
