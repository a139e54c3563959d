"""Published models as their own libraries load them."""

import torch
from PIL import Image


class Embedding(torch.nn.Module):
    """A transformers model with the one output that vitcli gives for it."""

    def __init__(self, name):
        import transformers

        super().__init__()
        self.kind = transformers.AutoConfig.from_pretrained(name).model_type
        classes = {
            "vit": "ViTForImageClassification",
            "dinov2": "Dinov2Model",
            "siglip": "SiglipVisionModel",
        }
        self.network = getattr(transformers, classes[self.kind]).from_pretrained(name)

    def forward(self, pixels):
        output = self.network(pixels)
        if self.kind == "dinov2":
            return torch.cat([output.pooler_output, output.last_hidden_state[:, 1:].mean(1)], 1)
        return output.logits if self.kind == "vit" else output.pooler_output


def load_source(name):
    """The network, its loader of one picture, and its preprocessing for `peers.stock_pixels`."""
    if name.startswith("timm/"):
        import timm

        network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        config = timm.data.resolve_model_data_config(network)
        transform = timm.data.create_transform(**config)
        facts = config | {
            "short_side": int(224 / config["crop_pct"]),
            "resample": 3,
            "rounds": True,
        }
        return network, lambda path: transform(Image.open(path).convert("RGB")), facts
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    facts = {
        "mean": processor.image_mean,
        "std": processor.image_std,
        "short_side": processor.size.get("shortest_edge"),
        "resample": int(processor.resample),
        "rounds": False,
    }

    def load(path):
        return processor(Image.open(path).convert("RGB"), return_tensors="pt").pixel_values[0]

    return Embedding(name).eval(), load, facts
