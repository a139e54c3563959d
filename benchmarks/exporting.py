"""Stock models for the peers: exporting.py FORM MODEL FOLDER [CALIBRATION_PICTURES]."""

import json
import sys
from pathlib import Path

import peers  # switches telemetry off
import torch
from stock_models import load_source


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
            program = torch.export.export(network, (example,))
            model = ov.convert_model(program, input=[example.shape])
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
