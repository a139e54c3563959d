"""Adapters, bare state dicts and Trainer checkpoints, against the libraries that saved them."""

import json
import pickle
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support import FiveTensorModel, close, five_tensors, randomise, write_classes
from test_checkpoints import PICTURES, edit_json, logits_of, pixel_values
from tiny_checkpoints import save, save_adapter, vit

from vitcli import Classifier
from vitcli.distributed import Job, Worker

NAMES = {"0": "a", "1": "b", "2": "c", "3": "d"}


@pytest.fixture
def base(tmp_path):
    save("vit", tmp_path / "base")
    edit_json(tmp_path / "base" / "config.json", id2label=NAMES)
    return tmp_path / "base"


def loaded(folder, **options):
    return hf.AutoModelForImageClassification.from_pretrained(
        folder, ignore_mismatched_sizes=True, **options
    )


@torch.no_grad()
def check(weights, network, processor=None, **options):
    expected = network.eval()(pixel_values=pixel_values(processor or vit()[1])).logits
    close(logits_of(weights, compile=False, **options), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("vit", {"use_rslora": True, "target_modules": "all-linear", "bias": "all"}),
        ("vit", {"target_modules": ["projection", "classifier"], "lora_bias": True}),
        ("vit", {"rank_pattern": {"1.attention.q_proj": 4}, "alpha_pattern": {r"[12]\..*": 7}}),
        ("vit", {"modules_to_save": ["classifier", "layernorm_after"]}),
        ("deit distilled", {"target_modules": ["o_proj", "fc2"]}),
        ("dinov2 swiglu", {"target_modules": "all-linear", "bias": "lora_only"}),
        ("clip classifier", {"target_modules": ["v_proj", "fc1"]}),
    ],
)
def test_adapter_on_its_named_base(tmp_path, kind, options):
    network, processor = save(kind, tmp_path / "base")
    adapted = save_adapter(network, tmp_path / "lora", tmp_path / "base", **options)
    check(tmp_path / "lora", adapted, processor)


def test_adapter_beside_its_base(base):
    plain = Classifier(base).fingerprint
    adapted = save_adapter(loaded(base), base, "no/such-model", modules_to_save=["classifier"])
    check(base, adapted)
    check(base / "model.safetensors", adapted)
    with_adapter = Classifier(base)
    assert with_adapter.labels == tuple("abcd")
    edit_json(base / "adapter_config.json", lora_alpha=4)
    assert len({plain, with_adapter.fingerprint, Classifier(base).fingerprint}) == 3


def test_adapter_with_the_names_of_older_transformers(base, tmp_path):
    adapted = save_adapter(loaded(base), lora := tmp_path / "lora", base)
    tensors = load_file(lora / "adapter_model.safetensors")
    (lora / "adapter_model.safetensors").unlink()
    old = {
        name.replace("layers", "encoder.layer").replace("q_proj", "attention.query"): tensor
        for name, tensor in tensors.items()
    }
    torch.save(old, lora / "adapter_model.bin")
    check(lora, adapted)


@pytest.mark.parametrize("kind", ["vit backbone", "clip"])
def test_adapter_gives_a_backbone_a_head(tmp_path, kind):
    _, processor = save(kind, base := tmp_path / "base")
    network = loaded(base, num_labels=3)
    adapted = save_adapter(network, tmp_path / "lora", base, modules_to_save=["classifier"])
    check(tmp_path / "lora", adapted, processor)


def test_labels_of_the_base_never_name_a_new_head(base, tmp_path):
    save_adapter(loaded(base), tmp_path / "kept", base)
    save_adapter(loaded(base), tmp_path / "new", base, modules_to_save=["classifier"])
    assert Classifier(tmp_path / "kept").labels == tuple("abcd")
    assert Classifier(tmp_path / "new").labels == tuple("0123")
    loaded(base, id2label=dict(enumerate("wxyz"))).config.save_pretrained(tmp_path / "new")
    assert Classifier(tmp_path / "new").labels == tuple("wxyz")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 5}, "rank 5"),
        ({"lora_alpha": "x"}, "malformed"),
        ({"base_model_name_or_path": None}, "--base"),
        ({"base_model_name_or_path": "/moved/away"}, "--base"),
    ],
)
def test_adapter_is_refused_by_name(cli, base, tmp_path, changes, words):
    save_adapter(loaded(base), tmp_path / "lora", base)
    edit_json(tmp_path / "lora" / "adapter_config.json", **changes)
    cli("inspect", tmp_path / "lora").refused(words)


def test_wrong_base_is_refused(cli, base, tmp_path, model):
    save_adapter(loaded(base), lora := tmp_path / "lora", base)
    save("clip", tmp_path / "clip")
    cli("inspect", lora, "--base", tmp_path / "clip").refused("does not have", "--base")
    cli("inspect", base, "--base", lora).refused("only an adapter")
    cli("inspect", base, "--base", model).refused("five-tensor")
    torch.save({"backbone.cls": torch.ones(3)}, tmp_path / "other.pth")
    cli("inspect", tmp_path / "other.pth", "--base", base).refused("backbone.cls")


@pytest.mark.parametrize(("name", "classes"), [("tuned.pth", 4), ("tuned.safetensors", 7)])
def test_bare_state_dict(cli, base, tmp_path, name, classes):
    network = randomise(loaded(base, num_labels=classes), seed=2)
    state = torch.nn.DataParallel(network).state_dict()
    (torch.save if name.endswith("pth") else save_file)(state, tmp_path / name)
    cli("inspect", tmp_path / name).refused("--base")
    check(tmp_path / name, network, base=base)
    assert Classifier(tmp_path / name, base=base).labels == tuple(map(str, range(classes)))


def test_base_supplies_missing_tensors(cli, base, tmp_path):
    network = loaded(base)
    randomise(network.vit.layers[2], seed=2)
    state = {k: v for k, v in network.state_dict().items() if ".2." in k or "classifier" in k}
    torch.save({"model_state_dict": state, "epoch": 3}, tuned := tmp_path / "tuned.pt")
    check(tuned, network, base=base)
    shown = cli("inspect", tuned, "--base", base, "--format", "json").json
    assert shown["outputs"]["labels"] == list("abcd")
    assert "supplies vit.embeddings.cls_token" in shown["model"]["tensors"]
    before = Classifier(tuned, base=base).fingerprint
    randomise(network, seed=3).save_pretrained(base)
    assert Classifier(tuned, base=base).fingerprint != before


def test_trainer_output(cli, base, tmp_path):
    network = randomise(loaded(base, id2label={0: "no", 1: "yes"}), seed=2)
    for step in (9, 10):
        network.save_pretrained(tmp_path / "run" / f"checkpoint-{step}")
    cli("inspect", tmp_path / "run").refused(last := tmp_path / "run" / "checkpoint-10")
    state = hf.TrainerState(best_model_checkpoint="elsewhere/checkpoint-9")
    state.save_to_json(last / "trainer_state.json")
    cli("inspect", tmp_path / "run").refused("checkpoint-9 was its best")
    cli("inspect", last).refused("--base")
    check(last, network, base=base)
    assert Classifier(last, base=base).labels == ("no", "yes")


def test_five_tensors_on_a_base(tmp_path, photos):
    metadata = {"num_heads": "2", "labels": json.dumps(list("abcde"))}
    base = FiveTensorModel(tmp_path / "base.safetensors", metadata)
    head = {"w_head": five_tensors(seed=1)["w_head"]}
    save_file(head, tmp_path / "head.safetensors")
    base.tensors |= head
    classifier = Classifier(tmp_path / "head.safetensors", base=base.path, compile=False)
    close(next(classifier.classify(photos[1][0])).logits, base.expected(photos[1][0]))
    assert classifier.labels == tuple("01234")


def test_ray_worker_finds_a_relative_base(base, tmp_path, monkeypatch):
    save_adapter(loaded(base), tmp_path / "lora", "moved")
    monkeypatch.chdir(tmp_path)
    model = Classifier("lora", base="base", scoring="raw").model
    job = pickle.dumps(Job.of(model, model.options))
    monkeypatch.chdir(base)
    assert Worker(pickle.loads(job)).model.fingerprint() == model.fingerprint()


def test_trained_model_stands_without_its_base(cli, base, tmp_path):
    save_adapter(loaded(base), lora := tmp_path / "lora", base)
    data, trained = write_classes(tmp_path / "data"), tmp_path / "trained.safetensors"
    expected = next(Classifier(lora, compile=False).embed(PICTURES)).embedding
    cli("train", data, "-w", lora, "-o", trained, "--no-compile").ok()
    cli("inspect", trained, "--base", base).refused("Leave out --base")
    cli("inspect", lora, "--base", trained).refused("vitcli model")
    shutil.rmtree(base)
    close(next(Classifier(trained, compile=False).embed(PICTURES)).embedding, expected)
    assert Classifier(trained, scoring="raw").classes.scoring == "raw"


@pytest.mark.parametrize("kind", ["vit", "siglip", "five tensors"])
def test_scoring_flag(tmp_path, model, kind):
    if kind != "five tensors":
        save(kind, tmp_path)
    weights = model if kind == "five tensors" else tmp_path
    options = {"compile": False, "classes": ["dog", "cat"] if kind == "siglip" else None}
    fingerprints = {Classifier(weights, **options).fingerprint}
    for scoring, expected in {
        "softmax": lambda logits: logits.softmax(0),
        "sigmoid": torch.sigmoid,
        "raw": lambda logits: logits,
    }.items():
        classifier = Classifier(weights, scoring=scoring, **options)
        result = next(classifier.classify(PICTURES))
        close(result.top(1)[0].score, expected(torch.tensor(result.logits)).max())
        fingerprints.add(classifier.fingerprint)
    assert len(fingerprints) == 3
