"""Against timm, which needs torchvision and so an environment of its own: `make test-timm`."""

import json

import pytest
import torch
from support import close, noise_picture, randomise, smooth_picture

from vitcli import Classifier
from vitcli.checkpoints.timm_architectures import constructor_arguments

timm = pytest.importorskip("timm", reason="timm has its own environment: make test-timm")

PICTURES = [noise_picture(0, 50, 75), noise_picture(1, 67, 41), smooth_picture(2, 333, 500)]
ACCEPTED = [name for name in timm.list_models() if constructor_arguments(name)]
# One architecture for each way of building a model; the others differ only in size.
KINDS = {
    json.dumps(constructor_arguments(name) | {"embed_dim": 0, "num_heads": 0}): name
    for name in ACCEPTED
}


def tiny(name, folder, pretrained_cfg=None, **arguments):
    arguments = {
        "embed_dim": 24,
        "depth": 2,
        "num_heads": 3,
        "img_size": 32,
        "patch_size": 8,
    } | arguments
    network = randomise(timm.create_model(name, num_classes=5, **arguments))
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
    assert type(block) is timm.models.vision_transformer.Block
    assert (ours["embed_dim"], ours["num_heads"]) == (network.embed_dim, block.attn.num_heads)
    assert (ours["eps"], ours["act_layer"]) == (
        block.norm1.eps,
        activations[type(block.mlp.act).__name__],
    )
    assert (ours["global_pool"], ours["reg_tokens"]) == (
        network.global_pool,
        network.num_reg_tokens,
    )
    assert ours["no_embed_class"] == network.no_embed_class and not network.pool_include_prefix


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
