"""Writing the exact model as ONNX, traced from the one forward pass."""

import io
import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from vitcli import __version__
from vitcli.classifier import Classifier
from vitcli.engines.cores import limit_torch_threads
from vitcli.engines.network import Network
from vitcli.errors import UsageError
from vitcli.spec import Precision
from vitcli.storage.atomic import write_whole
from vitcli.storage.outputs import claim

INPUT = "pixel_values"
OPSET = 17
# An ONNX file is one protobuf message, which ends at 2 GiB. The rest is room for the graph.
MAX_WEIGHT_BYTES = 2**31 - 2**24


class _Exportable(torch.nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.network = Network(classifier.model.checkpoint, Precision.FLOAT32, "cpu")
        self.words, self.has_head = classifier.text_head, bool(classifier.labels)

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        logits, embedding = self.network(pixel_values)
        if self.words:
            unit = torch.nn.functional.normalize(embedding, dim=1)
            logits = unit @ embedding.new_tensor(self.words.weight.T) + self.words.bias
        return (logits, embedding) if self.has_head else (embedding,)


def export(
    classifier: Classifier,
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    inputs: Iterable[Path] = (),
) -> None:
    """Write the model in float32, with its classes. `inputs` are more files to keep from harm."""
    try:
        import onnx
    except ImportError as error:
        raise UsageError("export needs ONNX. Install vitcli with its `export` extra.") from error
    checkpoint, spec = classifier.model.checkpoint, classifier.model.spec
    if spec.stages:
        source = spec.history.get("optimization", {}).get("source", "its source")
        raise UsageError(
            f"{checkpoint.name}: has int8 layers from `vitcli optimize`, and export writes exact "
            f"models. Export {source} instead."
        )
    with claim(Path(output), overwrite, [*checkpoint.files_and_configs, *inputs], (".onnx",)):
        limit_torch_threads(classifier.model.options.threads)
        module = _Exportable(classifier)
        if (size := sum(t.nbytes for t in module.network.tensors.values())) > MAX_WEIGHT_BYTES:
            raise UsageError(
                f"{checkpoint.name}: has {size / 1e9:.1f} GB of float32 weights, and one ONNX file "
                "holds 2.1 GB. Export a smaller model."
            )
        widths = {"logits": classifier.classes.outputs, "embedding": spec.embedding_width}
        widths = {name: width for name, width in widths.items() if width}
        example = torch.zeros(2, spec.architecture.channels, *spec.preprocessing.size)
        model = onnx.load_from_string(_traced(module, example, list(widths)))
        for value in model.graph.output:  # tracing leaves some widths unstated
            value.type.tensor_type.shape.dim[1].dim_value = widths[value.name]
        model.producer_name, model.producer_version = "vitcli", __version__
        onnx.helper.set_model_props(model, _metadata(classifier))
        write_whole(Path(output), model.SerializeToString())


def _traced(module: _Exportable, example: Tensor, outputs: list[str]) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # they say that every size but N becomes a constant
        torch.onnx.export(
            module,
            (example,),
            content,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=outputs,
            dynamic_axes={name: {0: "N"} for name in (INPUT, *outputs)},
            opset_version=OPSET,
            dynamo=False,
        )
    return content.getvalue()


def _metadata(classifier: Classifier) -> dict[str, str]:
    model, classes = classifier.model, classifier.classes
    metadata = {
        "source": model.checkpoint.public_name,
        "preprocessing": json.dumps(asdict(model.spec.preprocessing)),
    }
    if classes.names:
        metadata |= {"labels": json.dumps(classes.names), "scoring": classes.scoring.value}
    if classes.thresholds:
        metadata["thresholds"] = json.dumps(classes.thresholds)
    return metadata
