"""The other ways to do vitcli's job, each as its users would write it: peers.py KIND MODEL INPUT.

Each prints the records that vitcli prints, so that the answers can be compared.
"""

import json
import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def emit(path, vector):
    print(json.dumps({"path": str(path), "logits": vector.tolist()}))


def stock_pixels(folder):
    """The exported model's preprocessing in Pillow and numpy, as OpenVINO's samples do it."""
    import numpy as np
    from PIL import Image

    config = json.loads((folder / "preprocessing.json").read_text())
    mean, std = np.float32(config["mean"]), np.float32(config["std"])

    def load(path):
        image = Image.open(path).convert("RGB")
        short, size = config["short_side"], (224, 224)
        if short:
            size = [int(short * side / min(image.size)) for side in image.size]
        left, top = (
            round((side - 224) / 2) if config["rounds"] else (side - 224) // 2 for side in size
        )
        image = image.resize(size, config["resample"]).crop((left, top, left + 224, top + 224))
        return np.ascontiguousarray(
            ((np.asarray(image, "f4") / 255 - mean) / std).transpose(2, 0, 1)[None]
        )

    return load


def openvino(model, paths, precision="f32"):
    import openvino as ov

    model, hint = Path(model), "THROUGHPUT" if len(paths) > 1 else "LATENCY"
    config = {"PERFORMANCE_HINT": hint, "CACHE_DIR": str(model.parent / "cache")}
    if precision:
        config["INFERENCE_PRECISION_HINT"] = precision
    queue = ov.AsyncInferQueue(ov.Core().compile_model(model, "CPU", config))
    load, results = stock_pixels(model.parent), {}
    queue.set_callback(
        lambda request, path: results.update({path: request.get_output_tensor().data[0].copy()})
    )
    for path in paths:
        queue.start_async([load(path)], path)
    queue.wait_all()
    for path in paths:
        emit(path, results[path])


def onnxruntime(model, paths):
    import onnxruntime as ort

    ort.disable_telemetry_events()
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    load, name = stock_pixels(Path(model).parent), session.get_inputs()[0].name
    for path in paths:
        emit(path, session.run(None, {name: load(path)})[0][0])


def transformers_pipeline(model, paths):
    import numpy as np
    import transformers

    classify = transformers.pipeline("image-classification", model, device="cpu")
    classify.model.config.id2label = {index: index for index in range(1000)}
    found = classify(
        (str(path) for path in paths), batch_size=8, top_k=1000, function_to_apply="none"
    )
    for path, ranked in zip(paths, found, strict=True):
        emit(
            path,
            np.array([best["score"] for best in sorted(ranked, key=lambda best: best["label"])]),
        )


def transformers_words(classes, paths):
    import torch
    import transformers
    from PIL import Image

    name = "google/siglip-base-patch16-224"
    texts = [f"This is a photo of {line}." for line in Path(classes).read_text().splitlines()]
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding="max_length", return_tensors="pt"
    )
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    pixels = processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")
    with torch.inference_mode():
        output = transformers.SiglipModel.from_pretrained(name)(input_ids=ids.input_ids, **pixels)
    for path, vector in zip(paths, output.logits_per_image, strict=True):
        emit(path, vector)


def torch_loop(network, load, paths, batch_size, device="cpu", workers=2):
    import torch

    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            return load(paths[index])

    batches = torch.utils.data.DataLoader(
        Pictures(),
        batch_size,
        num_workers=workers,
        pin_memory=device != "cpu",
        multiprocessing_context="fork",  # the quickest start, and `load` cannot be pickled
    )
    with torch.inference_mode():
        for batch in batches:
            yield from network(batch.to(device, non_blocking=True)).float().cpu().numpy()


def source_library(model, paths):
    """transformers or timm, whichever published the model."""
    from stock_models import load_source

    network, load, _ = load_source(model)
    for path, vector in zip(paths, torch_loop(network, load, paths, 8), strict=True):
        emit(path, vector)


def plain_torch(model, paths):
    """The specification of `vit_classify`, written straight down."""
    import math

    import numpy as np
    import torch
    from PIL import Image
    from safetensors import safe_open

    with safe_open(model, "pt") as file:
        w, heads = {k: file.get_tensor(k) for k in file.keys()}, int(file.metadata()["num_heads"])  # noqa: SIM118
    patch = math.isqrt(len(w["w_proj"]) // 3)
    side = patch * math.isqrt(len(w["pos_embed"]) - 1)

    def load(path):
        image = Image.open(path).convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255

    def norm(x):
        return (x - x.mean(-1, True)) / torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-5)

    def network(x):
        seq = torch.nn.functional.unfold(x, patch, stride=patch).mT @ w["w_proj"]
        seq = torch.cat([w["cls_token"].expand(len(x), 1, -1), seq], 1) + w["pos_embed"]
        for w_q, w_k, w_v, w_o, w_mlp1, w_mlp2 in w["blocks_weights"]:
            h = norm(seq)
            q, k, v = ((h @ m).unflatten(2, (heads, -1)).transpose(1, 2) for m in (w_q, w_k, w_v))
            scores = q @ k.mT / math.sqrt(q.shape[-1])
            shares = (scores - scores.amax(-1, True)).exp()
            seq = seq + (shares / shares.sum(-1, True) @ v).transpose(1, 2).flatten(2) @ w_o
            z = norm(seq) @ w_mlp1
            seq = seq + 0.5 * z * (1 + torch.tanh(0.7978845608 * (z + 0.044715 * z**3))) @ w_mlp2
        return seq[:, 0] @ w["w_head"]

    for path, vector in zip(paths, torch_loop(network, load, paths, 32), strict=True):
        emit(path, vector)


def vitcli_from_python(model, paths):
    from vitcli import Classifier

    for result in Classifier(model, low_latency=len(paths) == 1).classify(paths):
        emit(result.path, result.logits)


KINDS = {
    "openvino": openvino,
    "openvino-bf16": lambda model, paths: openvino(model, paths, "bf16"),
    "openvino-default": lambda model, paths: openvino(model, paths, None),
    "onnxruntime": onnxruntime,
    "pipeline": transformers_pipeline,
    "words": transformers_words,
    "source": source_library,
    "plain-torch": plain_torch,
    "vitcli": vitcli_from_python,
}

if __name__ == "__main__":
    kind, model, inputs = sys.argv[1:]
    KINDS[kind](model, sorted(Path(inputs).iterdir()) if os.path.isdir(inputs) else [Path(inputs)])
