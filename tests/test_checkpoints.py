"""Each family and option against transformers, on tiny checkpoints that it wrote."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from support import close, five_tensors, noise_picture
from tiny_checkpoints import BACKBONES, CLASSIFIERS, save, word_tokenizer

from vitcli import Classifier
from vitcli.images.sources import Source

PICTURES = [noise_picture(0, 50, 75), noise_picture(1, 61, 40), noise_picture(2, 9, 9)]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pixel_values(processor, **options):
    return processor(PICTURES, return_tensors="pt", **options).pixel_values


def logits_of(weights, **options):
    return [result.logits for result in Classifier(weights, **options).classify(PICTURES)]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_classifiers(tmp_path, kind):
    network, processor = save(kind, tmp_path)
    expected = network(pixel_values(processor)).logits
    close(logits_of(tmp_path), expected)
    close(logits_of(tmp_path / "model.safetensors", compile=False), expected)


@pytest.mark.parametrize(
    "kind", ["vit", "deit distilled", "dinov2 swiglu", "dinov3", "clip vision", "siglip vision"]
)
def test_names_that_transformers_uses_in_memory(tmp_path, kind):
    save(kind, tmp_path / "usual")
    save(kind, tmp_path / "raw", save_original_format=False)
    usual, raw = (
        next(Classifier(tmp_path / n, compile=False).embed(PICTURES)) for n in ("usual", "raw")
    )
    close(raw.embedding, usual.embedding, 1e-6)


@pytest.mark.parametrize("kind", BACKBONES)
def test_embeddings(cli, tmp_path, photos, kind):
    network, processor = save(kind, tmp_path)
    pixels = pixel_values(processor)
    if kind in ("clip", "siglip"):
        expected = network.get_image_features(pixels).pooler_output
    else:
        output = network(pixels)
        tokens = output.last_hidden_state
        expected = {
            "vit backbone": lambda: tokens[:, 0],
            "dinov2 backbone": lambda: torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1),
            "dinov3": lambda: output.pooler_output,
            "dinov3 gated": lambda: output.pooler_output,
            "clip vision": lambda: output.image_embeds,
            "siglip vision": lambda: output.pooler_output,
        }[kind]()
    close([result.embedding for result in Classifier(tmp_path).embed(PICTURES)], expected)
    cli("classify", photos[0], "-w", tmp_path).refused("no classifier head", "embed", "train")


@pytest.mark.parametrize(
    "kind", ["vit", "deit distilled", "dinov2", "dinov2 registers", "siglip classifier"]
)
@pytest.mark.parametrize("size", [(48, 48), (24, 43)])
def test_other_sizes(tmp_path, kind, size):
    network, _ = save(kind, tmp_path)
    pixels = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    asked = {} if "dinov2" in kind else {"interpolate_pos_encoding": True}
    logits = Classifier(tmp_path, size=size, compile=False).model.engine.run(pixels.numpy()).logits
    close(logits, network(pixels, **asked).logits)


@pytest.mark.parametrize(
    "config",
    [
        {"size": 32},
        {"size": [32, 32], "resample": 0, "do_normalize": False},
        {"size": 32, "do_rescale": False, "image_mean": 100, "image_std": [50, 60, 70]},
        {"size": 32, "rescale_factor": 0.01, "resample": 1},
        {"feature_extractor_type": "DeiTFeatureExtractor", "size": 43, "crop_size": 32},
        {"image_processor_type": "CLIPImageProcessorFast", "size": 35, "crop_size": 32},
        {"image_processor_type": "BitImageProcessor", "size": 21, "crop_size": 32},
        {"image_processor_type": "BitImageProcessor", "do_resize": False, "crop_size": 32},
    ],
)
def test_processor_options(tmp_path, config):
    network, _ = save("vit", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    name = config.get("image_processor_type") or config.get("feature_extractor_type") or "ViTImage"
    family = name.split("Image")[0].split("Feature")[0]
    processor = getattr(hf, f"{family}ImageProcessorPil").from_pretrained(tmp_path)
    close(logits_of(tmp_path, compile=False), network(pixel_values(processor)).logits)


def test_long_picture_is_cropped_like_transformers(tmp_path):
    _, processor = save("dinov2", tmp_path)
    picture = noise_picture(0, 11, 900)
    expected = processor(picture, do_rescale=False, do_normalize=False).pixel_values[0]
    pixels = Classifier(tmp_path).model.loader.load(Source("", image=picture))
    close(pixels.transpose(2, 0, 1).astype(int), expected, 2)


def test_shards_half_precision_and_pickles(tmp_path):
    network, processor = save("vit", tmp_path / "shards", max_shard_size="20KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    expected = network(pixel_values(processor)).logits
    close(logits_of(tmp_path / "shards", compile=False), expected)
    save("vit", folder := tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    close(logits_of(folder, compile=False), expected)
    network.bfloat16().save_pretrained(folder)
    close(logits_of(folder, compile=False), network.float()(pixel_values(processor)).logits)


def test_pickle_with_code_is_not_run(cli, tmp_path, photos):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    save("vit", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Payload(), 2))
    cli("classify", photos[0], "-w", tmp_path).refused("pickle")
    assert not (tmp_path / "ran").exists()


def test_labels_and_scores_follow_the_checkpoint(tmp_path):
    save("vit", tmp_path)
    names = {"3": "d", "0": "a", "2": "c", "1": "b"}
    edit_json(tmp_path / "config.json", id2label=names, problem_type="multi_label_classification")
    result = next(Classifier(tmp_path, compile=False).classify(PICTURES))
    top = sorted(result.top(4), key=lambda best: best.index)
    assert [best.label for best in top] == list("abcd")
    close([best.score for best in top], torch.tensor(result.logits).sigmoid())


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"model_type": "swin"}, "swin"),
        ("config.json", {"hidden_act": "relu2"}, "relu2"),
        ("config.json", {"auto_map": {"AutoModel": "x.Y"}}, "never run"),
        ("config.json", {"num_hidden_layers": 2}, "encoder.layer.2"),
        ("config.json", {"num_hidden_layers": 4}, "missing"),
        ("config.json", {"hidden_size": 48}, "shape"),
        ("config.json", {"num_attention_heads": 5}, "5 heads"),
        ("config.json", {"num_attention_heads": "three"}, "malformed"),
        ("config.json", {"id2label": {"0": "a"}}, "id2label"),
        ("config.json", {"architecture": "vit_base_patch16_rpn_224"}, "rpn"),
        (
            "preprocessor_config.json",
            {"image_processor_type": "ConvNextImageProcessor"},
            "ConvNext",
        ),
        ("preprocessor_config.json", {"size": {"longest_edge": 32}}, "longest_edge"),
        ("preprocessor_config.json", {"size": 64}, "--size"),
    ],
)
def test_refuses_by_name(cli, tmp_path, photos, file, changes, words):
    save("vit", tmp_path)
    edit_json(tmp_path / file, **changes)
    cli("classify", photos[0], "-w", tmp_path).refused(words)


def test_preprocessing_is_never_guessed(cli, tmp_path, photos):
    network, processor = save("vit", tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    cli("classify", photos[0], "-w", tmp_path).refused("preprocessor_config.json", "--mean")
    stated = {"mean": 0.5, "std": 0.5, "resize": "stretch", "resample": "bilinear"}
    close(logits_of(tmp_path, compile=False, **stated), network(pixel_values(processor)).logits)


def test_all_zero_head(cli, tmp_path, photos):
    network, _ = save("vit", tmp_path)
    network.classifier.weight.zero_()
    network.save_pretrained(tmp_path)
    cli("classify", photos[0], "-w", tmp_path).refused("all-zero", "embed", "train")
    cli("embed", photos[0], "-w", tmp_path, "--no-compile").ok()


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_classes_in_words(cli, tmp_path, photos, kind, monkeypatch):
    network, processor = save(kind, tmp_path)
    path, classes = photos[1][0], ["a dog", "a big red cat", "cat"]
    pixels = processor(Image.open(path), return_tensors="pt").pixel_values

    def through_transformers(prompt):
        texts = [prompt.format(name) for name in classes]
        ids = word_tokenizer()(texts, padding="max_length", max_length=12, return_tensors="pt")
        return network(input_ids=ids.input_ids, pixel_values=pixels)

    (listed := tmp_path / "classes.txt").write_text("\n".join(classes[1:]))
    command = "classify", path, "-w", tmp_path, "--class", classes[0], "--classes", listed
    plain = through_transformers("This is a photo of {}.")
    logits = plain.logits_per_image[0]
    close(cli(*command).ok().records[0]["logits"], logits)
    scores = logits.softmax(0) if kind == "clip" else logits.sigmoid()
    (best,) = cli(*command, "--top-k", 1).records[0]["top"]
    assert best["label"] == classes[logits.argmax()]
    close(best["score"], scores.max())

    run = cli(*command, "--prompt", "This is a photo of {}.", "--prompt", "{}")
    mean = torch.nn.functional.normalize(plain.text_embeds + through_transformers("{}").text_embeds)
    averaged = network.logit_scale.exp() * mean @ plain.image_embeds[0]
    close(run.records[0]["logits"], averaged + getattr(network, "logit_bias", 0))
    assert "Compiling" not in run.err
    cli(*command, "--class", "dog " * 20).refused("12 tokens")
    monkeypatch.setattr("vitcli.classes.words._encode", None)
    cli(*command).ok()


def with_change(name, value):
    def write(path):
        tensors = {k: v for k, v in (five_tensors() | {name: value}).items() if v is not None}
        save_file(tensors, path, {"num_heads": "2"})

    return write


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs"),
        (lambda path: torch.save(five_tensors(), path), "pickle"),
        (lambda path: path.write_text("<html>"), "not a safetensors"),
        (with_change("w_head", None), "w_head is missing"),
        (with_change("bias", torch.zeros(5)), "bias"),
        (with_change("pos_embed", torch.zeros(17, 8)), "(17, 8)"),
        (with_change("cls_token", torch.zeros(16).half()), "cls_token F16"),
        (with_change("cls_token", torch.full((16,), np.nan)), "cls_token holds NaN"),
        (lambda path: save_file(five_tensors(), path, {"num_heads": "two"}), "num_heads"),
        (
            lambda path: save_file(five_tensors(), path, {"num_heads": "2", "labels": "[1"}),
            "labels",
        ),
        (lambda path: save_file(five_tensors(), path, {"vitcli_format": "9"}), "Upgrade"),
        (lambda path: save_file(five_tensors(), path, {"vitcli_format": "1"}), "metadata"),
    ],
)
def test_damaged_weights(cli, tmp_path, photos, damage, cause):
    save_file(five_tensors(), path := tmp_path / "m.safetensors", {"num_heads": "2"})
    damage(path)
    cli("classify", photos[0], "-w", path).refused(path, cause)
