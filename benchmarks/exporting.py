"""Stock models for the peers: exporting.py FORM MODEL FOLDER [CALIBRATION_PICTURES]."""

import json
import sys
from pathlib import Path

import peers  # switches telemetry off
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


def export(form, name, folder, calibration=None):
    example = torch.zeros(1, 3, 224, 224)
    if form in ("model.xml", "model.onnx"):
        network, _, facts = load_source(name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "preprocessing.json").write_text(json.dumps(facts))
    if form == "model.onnx":
        torch.onnx.export(network, example, folder / form, dynamo=False)
    elif form == "int8.onnx":
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(folder / "model.onnx", folder / form, op_types_to_quantize=["MatMul"])
    else:
        import openvino as ov

        if form == "model.xml":
            model = ov.convert_model(network, example_input=example, input=[example.shape])
        else:
            import nncf

            pictures = nncf.Dataset(sorted(Path(calibration).iterdir()), peers.stock_pixels(folder))
            smoothing = nncf.AdvancedSmoothQuantParameters(matmul=0.15)
            model = nncf.quantize(
                ov.Core().read_model(folder / "model.xml"),
                pictures,
                model_type=nncf.ModelType.TRANSFORMER,
                subset_size=128,
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    smooth_quant_alphas=smoothing
                ),
            )
        ov.save_model(model, folder / form, compress_to_fp16=False)


if __name__ == "__main__":
    export(sys.argv[1], sys.argv[2], Path(sys.argv[3]), *sys.argv[4:])
