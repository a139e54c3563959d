"""Against timm, which needs torchvision and so an environment of its own: `make test-timm`."""

import argparse
import json
import re
from contextlib import contextmanager

import pytest
import torch
import transformers as hf
from exported import check_export
from support import close, noise_picture, randomise, smooth_picture
from tiny_checkpoints import STRETCH, save, save_adapter

from vitcli import Classifier
from vitcli.checkpoints.timm_architectures import constructor_arguments, is_natively_quick_gelu
from vitcli.explain import Explainer
from vitcli.export import export
from vitcli.images.sources import Source

timm = pytest.importorskip("timm", reason="timm has its own environment: make test-timm")

PICTURES = [noise_picture(0, 50, 75), noise_picture(1, 67, 41), smooth_picture(2, 333, 500)]
ACCEPTED = [name for name in timm.list_models() if constructor_arguments(name)]
# One architecture for each way of building a model; the others differ only in size.
KINDS = {
    json.dumps(constructor_arguments(name) | {"embed_dim": 0, "num_heads": 0}): name
    for name in ACCEPTED
}

ROTARY = [
    "eva02_base_patch16_clip_224",
    "vit_pe_core_tiny_patch16_384",
    "vit_small_plus_patch16_dinov3_qkvb",
]


@contextmanager
def edited(folder):
    config = json.loads((folder / "config.json").read_text())
    yield config
    (folder / "config.json").write_text(json.dumps(config))


def tiny(name, folder, pretrained_cfg=None, num_classes=5, **arguments):
    arguments = {
        "embed_dim": 48,
        "depth": 2,
        "num_heads": 3,
        "img_size": 32,
        "patch_size": 8,
    } | arguments
    network = randomise(timm.create_model(name, num_classes=num_classes, **arguments))
    network.pretrained_cfg |= {"input_size": (3, 32, 32)} | (pretrained_cfg or {})
    timm.models._hub.save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    return network


@torch.no_grad()
def check(network, weights, tolerance=1e-4, size=None, **options):
    config = timm.data.resolve_data_config({"input_size": size and (3, *size)}, model=network)
    pixels = torch.stack(list(map(timm.data.create_transform(**config), PICTURES)))
    classifier = Classifier(weights, size=size, **options)
    close([result.logits for result in classifier.classify(PICTURES)], network(pixels), tolerance)
    if not hasattr(network, "head_dist"):
        expected = network.forward_head(network.forward_features(pixels), pre_logits=True)
        close([result.embedding for result in classifier.embed(PICTURES)], expected, tolerance)


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted_architecture_is_described_rightly(name):
    with torch.device("meta"):
        network = timm.create_model(name, depth=1)
    ours, block = constructor_arguments(name), network.blocks[0]
    activations = {
        "GELU": "gelu",
        "GELUTanh": "gelu_tanh",
        "QuickGELU": "quick_gelu",
        "SiLU": "swiglu",
    }
    assert type(block) is (
        timm.models.eva.EvaBlock if ours["eva"] else timm.models.vision_transformer.Block
    )
    assert (ours["embed_dim"], ours["num_heads"]) == (network.embed_dim, block.attn.num_heads)
    assert (ours["eps"], ours["act_layer"]) == (
        block.norm1.eps,
        activations[type(block.mlp.act).__name__],
    )
    assert (ours["global_pool"], ours["reg_tokens"]) == (
        network.global_pool,
        0 if network.reg_token is None else network.reg_token.shape[1],
    )
    assert ours["no_embed_class"] == network.no_embed_class
    assert not getattr(network, "pool_include_prefix", False)
    assert ours["class_token"] == (network.cls_token is not None)
    assert ours["pre_norm"] != isinstance(network.norm_pre, torch.nn.Identity)
    tensors = block.state_dict()
    assert bool(ours["init_values"]) == any("gamma" in key for key in tensors)
    assert ours["qkv_bias"] == any(re.fullmatch(r"attn\.q.*bias", key) for key in tensors)
    if ours.get("rope_type") == "cat":
        stated = tuple(ours["ref_feat_shape"]), ours["rope_grid_offset"]
        assert stated == (tuple(network.rope.ref_feat_shape), network.rope.grid_offset)


@pytest.mark.parametrize("name", KINDS.values())
def test_each_kind(tmp_path, name):
    check(tiny(name, tmp_path), tmp_path, compile=False)


@pytest.mark.parametrize(
    "arguments",
    [
        {"global_pool": "avg"},
        {"global_pool": "avg", "fc_norm": False, "reg_tokens": 2},
        {"global_pool": "map"},
        {"fc_norm": True},
        {"final_norm": False, "qkv_bias": False, "act_layer": "gelu_tanh"},
    ],
)
def test_model_arguments(tmp_path, arguments):
    check(tiny("vit_tiny_patch16_224", tmp_path, **arguments), tmp_path)


def test_squash_and_other_sizes(tmp_path):
    network = tiny("vit_tiny_patch16_224", tmp_path / "squash", {"crop_mode": "squash"})
    check(network, tmp_path / "squash", compile=False)
    for size in ((48, 48), (24, 40)):
        network = tiny("vit_tiny_patch16_224", tmp_path)
        network.set_input_size(size)
        check(network, tmp_path, size=size, compile=False)


@pytest.mark.parametrize("name", ROTARY)
def test_rotary_model_at_another_size_exported_and_explained(tmp_path, name):
    network = tiny(name, tmp_path)
    check(network, tmp_path)
    network.set_input_size((24, 40))
    check(network, tmp_path, size=(24, 40), compile=False)
    classifier = Classifier(tmp_path, size=(24, 40), compile=False)
    export(classifier, tmp_path / "m.onnx")
    check_export(tmp_path / "m.onnx", classifier)
    assert Explainer(classifier).explain(PICTURES[0]).heat.shape == (3, 5)


def test_layer_scale_is_read_from_the_tensors(tmp_path):
    network = tiny("vit_tiny_patch16_224", tmp_path, init_values=1.0)
    with edited(tmp_path) as config:
        del config["model_args"]["init_values"]
    check(network, tmp_path, compile=False)


def test_quick_gelu_weights_are_those_that_timm_notes():
    for name in timm.list_pretrained("vit_*_clip_[0-9]*"):
        notes = timm.get_pretrained_cfg(name).notes or ()
        assert is_natively_quick_gelu(*name.split(".")) == ("QuickGELU" in str(notes)), name


@torch.no_grad()
def test_quick_gelu_weights_under_the_plain_name(tmp_path):
    network = tiny("vit_base_patch32_clip_quickgelu_224.openai", tmp_path, num_classes=512)
    with edited(tmp_path) as config:
        config["architecture"] = "vit_base_patch32_clip_224"
    pixels = torch.randn(2, 3, 32, 32)
    close([r.embedding for r in Classifier(tmp_path, compile=False).embed(pixels)], network(pixels))
    check(tiny("vit_base_patch32_clip_224.openai", tmp_path), tmp_path, compile=False)


def test_config_values_that_timm_honours(tmp_path):
    tiny("vit_tiny_patch16_224", tmp_path, {"label_names": list("abcde"), "num_classes": 5})
    plain = Classifier(tmp_path).fingerprint
    with edited(tmp_path) as config:
        config["pretrained_cfg"]["input_size"] = [3, 224, 224]
        config["problem_type"] = "multi_label_classification"
    network = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    check(network, tmp_path, compile=False)
    classifier = Classifier(tmp_path)
    assert list(classifier.labels) == network.pretrained_cfg["label_names"] == list("abcde")
    assert classifier.classes.scoring == "sigmoid" and classifier.fingerprint != plain


def test_one_logit_is_two_classes(tmp_path):
    tiny("vit_tiny_patch16_224", tmp_path, num_classes=1)
    with edited(tmp_path) as config:
        config["label_names"] = ["no", "yes"]
    result = next(Classifier(tmp_path, compile=False).classify(PICTURES))
    scores = {best.label: best.score for best in result.top(2)}
    close([scores["no"], scores["yes"]], (torch.tensor([-1, 1]) * result.logits[0]).sigmoid())


def test_minimal_config(cli, tmp_path):
    tiny("vit_tiny_patch16_224", base := tmp_path / "base")
    network = tiny("vit_tiny_patch16_224", tuned := tmp_path / "tuned", num_classes=3)
    with edited(tuned) as config:
        del config["pretrained_cfg"]
    cli("inspect", tuned).refused("--base", "--mean")
    check(network, tuned, base=base, compile=False)
    network.pretrained_cfg["crop_pct"] = 1
    check(network, tuned, mean=0.5, std=0.5, resize="crop", resample="bicubic", compile=False)


@pytest.mark.parametrize("has_ema", [False, True])
def test_training_checkpoint(cli, tmp_path, photos, has_ema):
    name = "vit_tiny_patch16_224"
    tiny(name, base := tmp_path / "base", {"label_names": list("abcde"), "num_classes": 5})
    options = {"mean": (0.1, 0.2, 0.3), "crop_pct": 0.8}
    network = tiny(
        name,
        tmp_path / "unused",
        options | {"input_size": (3, 48, 48)},
        global_pool="avg",
        img_size=48,
    )
    ema = timm.utils.ModelEmaV3(network) if has_ema else None
    expected = randomise(ema.module, seed=1) if ema else network
    args = argparse.Namespace(model=name, gp="avg", img_size=48, std=None, **options)
    (run := tmp_path / "run").mkdir()
    optimizer = torch.optim.AdamW(network.parameters())
    saver = timm.utils.CheckpointSaver(network, optimizer, args, ema, checkpoint_dir=str(run))
    saver.save_checkpoint(0, 0.5)

    cli("inspect", run).refused(best := run / "model_best.pth.tar")
    cli("inspect", best).refused(f"--base timm/{name}")
    check(expected, best, base=base, compile=False)
    assert Classifier(best, base=base).labels == tuple("01234")
    said = cli("classify", photos[1][0], "-w", best, "--base", base, "--no-compile").ok().err
    assert ("took the EMA weights" if has_ema else "without EMA") in said
    tiny("deit_tiny_patch16_224", base)
    cli("inspect", best, "--base", base).refused(f"trained from {name}")


def test_adapter(tmp_path):
    network = tiny("vit_tiny_patch16_224", base := tmp_path / "base")
    layers = {"target_modules": ["qkv", "fc1"], "modules_to_save": ["head"]}
    adapted = save_adapter(network, tmp_path / "lora", "", **layers)
    check(adapted.merge_and_unload(), tmp_path / "lora", base=base, compile=False)


def test_unknown_options_are_refused(cli, tmp_path, photos):
    tiny("vit_tiny_patch16_224", tmp_path, qk_norm=True)
    cli("classify", photos[0], "-w", tmp_path).refused("qk_norm")
    tiny("vit_tiny_patch16_224", tmp_path, global_pool="max")
    cli("classify", photos[0], "-w", tmp_path).refused("max")


@pytest.mark.downloads
@pytest.mark.parametrize("size", ["tiny", "small"])
def test_published_checkpoints(size):
    name = f"timm/vit_{size}_patch16_224.augreg_in21k_ft_in1k"
    check(timm.create_model(f"hf-hub:{name}", pretrained=True).eval(), name, 1e-3)


@torch.no_grad()
def test_dinov3_processor_of_transformers(tmp_path):
    """It resizes in floating point, so it agrees only to the rounding of 8-bit pixels."""
    save("dinov3", tmp_path)
    (processor := hf.DINOv3ViTImageProcessor(**STRETCH)).save_pretrained(tmp_path)
    model = Classifier(tmp_path).model
    mean, std = model.spec.preprocessing.mean, model.spec.preprocessing.std
    for picture in PICTURES:
        theirs = processor(picture).pixel_values[0].permute(1, 2, 0).numpy() * std + mean
        close(model.loader.load(Source("", image=picture)), 255 * theirs, 1.01)
