"""Rotary positions at other sizes, under merging, in training and in heat maps."""

import pytest
import torch
from support import close, write_classes
from tiny_checkpoints import save

from vitcli import Classifier
from vitcli.engines.network import Network
from vitcli.engines.runtime import openvino
from vitcli.engines.tracing import trace
from vitcli.model.rotary import Rotation
from vitcli.spec import Precision


@pytest.fixture(scope="module")
def dinov3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov3")
    return folder, save("dinov3", folder)[0]


@torch.no_grad()
def test_other_size(dinov3):
    pixels = torch.randn(2, 3, 24, 43, generator=torch.Generator().manual_seed(0))
    engine = Classifier(dinov3[0], size=(24, 43), compile=False).model.engine
    close(engine.run(pixels.numpy()).embeddings, dinov3[1](pixels).pooler_output)


def test_merged_token_scores_as_its_members_do_on_average(dinov3):
    architecture = Classifier(dinov3[0]).model.spec.architecture
    generator = torch.Generator().manual_seed(0)
    key, shares = torch.randn(24, generator=generator), torch.rand(2, 5, 16, generator=generator)
    rotation = Rotation(architecture, (4, 4), key)
    prefix, patches = rotation.turn(key.expand(2, 19, -1)).split([3, 16], 1)
    rotation.merge(shares)
    close(rotation.turn(key.expand(2, 8, -1)), torch.cat([prefix, shares @ patches], 1))


@torch.no_grad()
def test_merging_follows_the_positions(dinov3):
    network = Network(Classifier(dinov3[0]).model.checkpoint, Precision.FLOAT32, "cpu")
    pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    exact, merged = network(pixels)[1], network(pixels, (15, 14, 14))[1]
    assert 0.99 < torch.cosine_similarity(exact, merged).min() < 0.999999
    graph = trace(lambda images: network(images, (15, 14, 14)), pixels.numpy())
    compiled = openvino.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    close(compiled(pixels.numpy())[0], merged)


def test_train_and_explain(cli, dinov3, tmp_path):
    data, trained = write_classes(tmp_path / "data"), tmp_path / "trained.safetensors"
    flags = "--unfreeze", 3, "--epochs", 1, "--no-compile"
    cli("train", data, "-w", dinov3[0], "-o", trained, *flags).ok()
    assert Classifier(trained).model.spec.architecture.rotary.base == 100
    run = cli("explain", data / "red" / "0.png", "-w", trained, "-o", tmp_path / "maps")
    assert run.ok().records[0]["label"] == "red"
