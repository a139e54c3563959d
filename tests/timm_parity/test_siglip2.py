"""Published SigLIP 2, whose 1.5 GB are too much for the default suite: `make test-timm`."""

import pytest
import torch
import transformers as hf
from support import close, smooth_picture

from vitcli import Classifier

pytest.importorskip("timm", reason="it runs with the slower comparisons: make test-timm")


@pytest.mark.downloads
@torch.no_grad()
def test_siglip2():
    name, picture = "google/siglip2-base-patch16-224", smooth_picture(2, 333, 500)
    classes = ["a Temple", "a flower (orange)", "café 2"]
    # It learnt from lower case. AutoTokenizer picks Gemma's class, which does not lower it.
    tokenize = hf.Siglip2Tokenizer.from_pretrained(name)
    texts = [f"This is a photo of {text}." for text in classes]
    ids = tokenize(texts, padding="max_length", max_length=64, return_tensors="pt").input_ids
    pixels = hf.SiglipImageProcessorPil.from_pretrained(name)(picture, return_tensors="pt")
    expected = hf.SiglipModel.from_pretrained(name)(input_ids=ids, **pixels)
    classifier = Classifier(name, classes=classes)
    close(next(classifier.classify(picture)).logits, expected.logits_per_image[0], 1e-3)
    pooled = expected.vision_model_output.pooler_output[0]
    close(next(classifier.embed(picture)).embedding, pooled, 1e-3)
