"""`vitcli export`, with ONNX Runtime as the judge."""

import json
import sys

import pytest
from exported import check_export
from support import SAMPLES, STORED
from tiny_checkpoints import save

from vitcli import Classifier


@pytest.mark.parametrize(
    "kind", ["vit", "deit distilled", "dinov2 swiglu", "dinov3", "siglip vision"]
)
def test_families(cli, tmp_path, kind):
    save(kind, tmp_path)
    cli("export", "-w", tmp_path, "--size", "24x43", "-o", output := tmp_path / "m.onnx").ok()
    metadata = check_export(output, Classifier(tmp_path, size="24x43", compile=False))
    assert json.loads(metadata["preprocessing"])["size"] == [24, 43]


@pytest.mark.parametrize(
    "weights", [SAMPLES / "digits.safetensors", STORED / "trained.safetensors"]
)
def test_five_tensor_and_trained_models(cli, tmp_path, weights):
    cli("export", "-w", weights, "-o", output := tmp_path / "m.onnx").ok()
    assert check_export(output, Classifier(weights, compile=False), 1e-3)["scoring"] == "softmax"


@pytest.mark.parametrize(("kind", "scoring"), [("clip", "softmax"), ("siglip", "sigmoid")])
def test_classes_in_words_become_the_head(cli, tmp_path, kind, scoring):
    save(kind, tmp_path)
    words = "--class", "a dog", "--class", "cat", "--prompt", "big {}"
    cli("export", "-w", tmp_path, *words, "-o", output := tmp_path / "m.onnx").ok()
    classifier = Classifier(tmp_path, classes=["a dog", "cat"], prompts=["big {}"], compile=False)
    assert check_export(output, classifier)["scoring"] == scoring


def test_refusals(cli, tmp_path, model, monkeypatch):
    output = tmp_path / "m.onnx"
    cli("export", "-w", STORED / "optimised.safetensors", "-o", output).refused("int8")
    cli("export", "-w", model, "-o", tmp_path / "m.safetensors").refused(".onnx")
    cli("export", "-w", model, "-o", model, "--overwrite").refused("is an input")
    assert not list(tmp_path.iterdir())
    output.write_text("kept")
    cli("export", "-w", model, "-o", output).refused("--overwrite")
    assert output.read_text() == "kept"
    cli("export", "-w", model, "-o", output, "--overwrite").ok()
    check_export(output, Classifier(model, compile=False))
    monkeypatch.setitem(sys.modules, "onnx", None)
    cli("export", "-w", model, "-o", output, "--overwrite").refused("`export` extra")
