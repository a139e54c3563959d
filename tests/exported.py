"""Comparing an exported model, as ONNX Runtime runs it, with vitcli's own answers."""

import json

import numpy as np
import onnx
import onnxruntime
from support import close

onnxruntime.disable_telemetry_events()


def check_export(path, classifier, tolerance=1e-4):
    """Returns the file's metadata."""
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = ["logits", "embedding"] if classifier.labels else ["embedding"]
    assert [output.name for output in session.get_outputs()] == names
    (given,) = session.get_inputs()
    assert isinstance(given.shape[0], str)
    for count in (1, 3):
        pixels = np.random.default_rng(count).standard_normal((count, *given.shape[1:]), "f4")
        outputs = session.run(None, {"pixel_values": pixels})
        close(outputs[-1], [result.embedding for result in classifier.embed(pixels)], tolerance)
        if classifier.labels:
            close(outputs[0], [result.logits for result in classifier.classify(pixels)], tolerance)
    metadata = session.get_modelmeta().custom_metadata_map
    assert tuple(json.loads(metadata.get("labels", "[]"))) == classifier.labels
    return metadata
