import numpy as np
import pytest
from PIL import Image
from support import DATA, close, needs_data, noise_picture
from tiny_checkpoints import save

from vitcli import Classifier
from vitcli.explain import Explainer


def test_writes_a_png_for_each_picture(cli, model, photos, tmp_path):
    (folder, paths), maps = photos, tmp_path / "maps"
    noise_picture().save(folder / "b" / "a.png")
    (folder / "broken.png").write_bytes(b"")
    for flags in ([], ["--overwrite"]):
        run = cli("explain", folder, "-w", model, "-o", maps, *flags)
        assert run.code == 1 and len(list(maps.iterdir())) == 7
    cli("explain", folder, "-w", model, "-o", maps).refused("a.png", "--overwrite")
    assert Image.open(run.records[0]["file"]).format == "PNG"
    close(run.records[0]["logit"], model.expected(paths[0]).max())
    chosen = cli("explain", paths[0], "-w", model, "-o", maps, "--target", 3).ok().records[0]
    close(chosen["logit"], model.expected(paths[0])[3])
    cli("explain", paths[0], "-w", model, "-o", maps, "--target", "cat").refused("no such class")


def test_a_terminal_gets_plain_lines(cli, model, tmp_path, monkeypatch):
    noise_picture().save(path := tmp_path / "{a}\x1b.png")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    line = cli("explain", path, "-w", model, "-o", tmp_path / "maps", "--target", 3).ok().out
    assert rb"{a}\x1b.png: 3 (0." in line and line.endswith(b"maps/{a}_.png\n")


def test_never_replaces_a_picture(cli, model, photos, tmp_path):
    (maps := tmp_path / "maps").mkdir()
    noise_picture().save(maps / "a.png")
    cli("explain", photos[1][0], "-w", model, "-o", maps).ok()
    assert (
        Image.open(maps / "a.png").size == noise_picture().size and len(list(maps.iterdir())) == 2
    )


@pytest.mark.parametrize("kind", ["deit distilled", "dinov2 registers", "siglip", "clip"])
def test_each_way_of_pooling(tmp_path, kind):
    save(kind, tmp_path)
    words = ["a dog", "a cat"] if kind in ("siglip", "clip") else None
    classifier = Classifier(tmp_path, classes=words, compile=False)
    first, second = (Explainer(classifier, target).explain(noise_picture()) for target in (0, 1))
    assert first.heat.shape == (4, 4) and (first.heat != second.heat).any()
    close(second.target.logit, next(classifier.classify(noise_picture())).logits[1])


def test_heat_falls_on_the_mark_that_decides_the_class(cli, tmp_path):
    def marked(seed, channel, row, column):
        pixels = np.asarray(noise_picture(seed, 16, 16)) // 3
        pixels[4 * row : 4 * row + 4, 4 * column : 4 * column + 4, channel] = 255
        return Image.fromarray(pixels)

    places = [(channel, *divmod(place, 4)) for channel in range(3) for place in range(16)]
    for seed, (channel, row, column) in enumerate(places * 2):
        (tmp_path / "data" / str(channel)).mkdir(parents=True, exist_ok=True)
        marked(seed, channel, row, column).save(tmp_path / "data" / str(channel) / f"{seed}.png")
    shape = "--size", 16, "--width", 16, "--depth", 1, "--augment", "none", "--epochs", 60
    cli("train", tmp_path / "data", "--from-scratch", *shape, "-o", tmp_path / "m").ok()
    explainer = Explainer(Classifier(tmp_path / "m"))
    hottest = [explainer.explain(marked(999, *place)).heat.argmax() for place in places]
    assert np.mean(np.array(hottest) == np.arange(48) % 16) > 0.5  # chance gives a sixteenth


@needs_data
@pytest.mark.downloads
def test_hiding_hot_patches_lowers_the_logit_more_than_hiding_random_ones():
    classifier = Classifier("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", compile=False)
    explainer, chance, drops = Explainer(classifier), np.random.default_rng(0), []
    for path in sorted((DATA / "imagenet").iterdir())[::84]:
        explanation = explainer.explain(path)
        hot = explanation.heat > np.quantile(explanation.heat, 0.8)
        masks = hot, chance.permutation(hot.ravel()).reshape(hot.shape)
        hidden = [
            np.where(np.kron(m, np.ones((16, 16)))[..., None], 128, explanation.pixels)
            for m in masks
        ]
        logits = classifier.model.engine.run(np.uint8(hidden)).logits[:, explanation.target.index]
        drops.append(explanation.target.logit - logits)
    by_heat, by_chance = np.mean(drops, 0)
    assert by_heat > max(by_chance, 0) + 1


def test_maps_may_go_beside_their_picture(cli, model, photos):
    assert len(cli("explain", photos[1][0], "-w", model, "-o", photos[0]).ok().records) == 1
