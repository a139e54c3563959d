"""Against open_clip, which needs torchvision: `make test-timm`."""

import json

import pytest
import torch
import transformers as hf
from exported import check_export
from support import close, noise_picture, randomise, smooth_picture

from vitcli import Classifier
from vitcli.checkpoints.open_clip import supported_towers
from vitcli.export import export

open_clip = pytest.importorskip("open_clip", reason="it has timm's environment: make test-timm")

PICTURES = [noise_picture(0, 50, 75), noise_picture(1, 67, 41), smooth_picture(2, 333, 500)]
CLASSES = ["a Dog!", "Cooper\u2019s  hawk", "caf\u00e9 42", "\ufb01sh &amp; chips"]
VISION = {"layers": 2, "width": 24, "head_width": 8, "patch_size": 8, "image_size": 32}
TEXT = {"layers": 2, "width": 16, "heads": 2, "context_length": 20}


@pytest.fixture(scope="module")
def tokenizer():
    """open_clip's vocabulary in the form that its hub repositories hold."""
    simple = open_clip.tokenizer.SimpleTokenizer()
    renamed = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {renamed.get(token, token): index for token, index in simple.encoder.items()}
    return hf.CLIPTokenizer(vocab=vocabulary, merges=list(simple.bpe_ranks))


def tiny(folder, vision=None, text=None, preprocess=None, **options):
    towers = {"vision_cfg": VISION | (vision or {}), "text_cfg": TEXT | (text or {})}
    config = {"model_cfg": {"embed_dim": 10} | towers | options, "preprocess_cfg": preprocess or {}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    network, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    torch.save(randomise(network).state_dict(), folder / "open_clip_pytorch_model.bin")
    return network, transform


@torch.no_grad()
def check(network, transform, classifier):
    pixels = torch.stack(list(map(transform, PICTURES)))
    ids = open_clip.tokenize([f"This is a photo of {name}." for name in CLASSES], 20)
    close([result.embedding for result in classifier.embed(PICTURES)], network.encode_image(pixels))
    close([r.logits for r in classifier.classify(PICTURES)], network.get_logits(pixels, ids)[0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quick_gelu": True, "preprocess": {"resize_mode": "squash", "interpolation": "bilinear"}},
        {"vision": {"pool_type": "avg", "no_ln_pre": True, "final_ln_after_pool": True}},
        {"vision": {"ls_init_value": 1.0, "pool_type": "avg"}, "text": {"ls_init_value": 1.0}},
        {"custom_text": True, "init_logit_bias": -1, "text": {"proj_bias": True}},
        {"vision": {"pos_embed_type": "sin_cos_2d"}, "preprocess": {"mean": [0.1, 0.2, 0.3]}},
    ],
)
def test_options(tmp_path, tokenizer, options):
    network, transform = tiny(tmp_path, **options)
    tokenizer.save_pretrained(tmp_path)
    classifier = Classifier(tmp_path, classes=CLASSES, compile=False)
    check(network, transform, classifier)
    assert (classifier.classes.scoring == "sigmoid") == ("init_logit_bias" in options)


def test_training_checkpoint_on_a_base_and_its_export(cli, tmp_path, tokenizer, photos):
    (base := tmp_path / "base").mkdir()
    network, transform = tiny(base)
    cli("classify", photos[0], "-w", base, "--class", "dog").refused("tokenizer.json")
    tokenizer.save_pretrained(base)
    state = torch.nn.DataParallel(randomise(network, seed=1)).state_dict()
    torch.save({"epoch": 1, "state_dict": state}, tmp_path / "epoch_1.pt")
    classifier = Classifier(tmp_path / "epoch_1.pt", base=base, classes=CLASSES)
    check(network, transform, classifier)
    export(classifier, tmp_path / "m.onnx")
    check_export(tmp_path / "m.onnx", classifier)


@pytest.mark.parametrize("name", ["ViT-B-16", "ViT-L-14-quickgelu", "ViT-H-14", "ViT-bigG-14"])
def test_published_configs_are_accepted(name):
    config = open_clip.get_model_config(name)
    _, vision, _ = supported_towers(name, {"model_cfg": config})
    with torch.device("meta"):
        block = open_clip.CLIP(**config).visual.transformer.resblocks[0]
    assert vision["width"] // vision["head_width"] == block.attn.num_heads


@pytest.mark.parametrize(
    ("name", "words"),
    [("RN50", "ResNet"), ("convnext_base", "timm_model_name"), ("coca_ViT-B-32", "multimodal_cfg")],
)
def test_other_towers_are_refused_by_name(cli, tmp_path, name, words):
    tiny(tmp_path)
    config = {"model_cfg": open_clip.get_model_config(name)}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    cli("inspect", tmp_path).refused(words)
