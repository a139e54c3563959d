"""Published checkpoints against transformers, from the image file on."""

import json
import os

import pytest
import torch
import transformers as hf
from PIL import Image
from sklearn.datasets import load_sample_images
from support import ROOT, close, run_process, smooth_picture

from vitcli import Classifier

TIMM_LOGITS = json.loads((ROOT / "tests" / "timm_parity" / "logits.json").read_text())

pytestmark = pytest.mark.downloads


@pytest.fixture
def photographs(tmp_path):
    paths = [tmp_path / f"{index}.jpg" for index in range(2)]
    for path, pixels in zip(paths, load_sample_images().images, strict=True):
        Image.fromarray(pixels).save(path)
    return paths


@torch.no_grad()
def through_transformers(name, model_class, paths, **inputs):
    processor = hf.AutoImageProcessor.from_pretrained(name, backend="pil")
    pixels = processor(list(map(Image.open, paths)), return_tensors="pt")
    return model_class.from_pretrained(name)(**pixels, **inputs)


def test_vit_base_and_offline_use(photographs):
    name = "google/vit-base-patch16-224"
    results = list(Classifier(name).classify(photographs))
    expected = through_transformers(name, hf.ViTForImageClassification, photographs).logits
    close([result.logits for result in results], expected, 1e-3)
    assert (
        results[1].top(1)[0].label
        == hf.AutoConfig.from_pretrained(name).id2label[int(expected[1].argmax())]
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    run = run_process("classify", photographs[0], "-w", f"{name}@main", env=offline)
    close(run.ok().records[0]["logits"], expected[0], 1e-3)
    run_process("inspect", f"{name}@not-downloaded", env=offline).refused("could not be downloaded")


def test_dinov2(photographs):
    name = "facebook/dinov2-small"
    tokens = through_transformers(name, hf.Dinov2Model, photographs).last_hidden_state
    embeddings = [result.embedding for result in Classifier(name).embed(photographs)]
    close(embeddings, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1), 1e-3)


def test_siglip(photographs):
    name, classes = "google/siglip-base-patch16-224", ["a Temple", "a flower (orange)", "café 2"]
    texts = [f"This is a photo of {text}." for text in classes]
    ids = hf.AutoTokenizer.from_pretrained(name)(texts, padding="max_length", return_tensors="pt")
    expected = through_transformers(name, hf.SiglipModel, photographs, input_ids=ids.input_ids)
    classifier = Classifier(name, classes=classes)
    close([r.logits for r in classifier.classify(photographs)], expected.logits_per_image, 1e-3)
    pooled = expected.vision_model_output.pooler_output
    close([result.embedding for result in classifier.embed(photographs)], pooled, 1e-3)


def test_timm_checkpoint_has_imagenet_names():
    labels = Classifier("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k").labels
    names = hf.AutoConfig.from_pretrained("google/vit-base-patch16-224").id2label
    assert list(labels) == [names[index] for index in range(1000)]


@pytest.mark.parametrize(("name", "recorded"), TIMM_LOGITS.items(), ids=TIMM_LOGITS)
def test_logits_that_timm_gave(name, recorded):
    (result,) = Classifier(name).classify(smooth_picture(2, 333, 500))
    close(result.logits[:: 1000 // len(recorded)], recorded, 1e-3)
