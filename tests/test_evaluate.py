import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn import metrics
from support import FiveTensorModel, close, smooth_picture

from vitcli.checkpoints.imagenet import imagenet_classes
from vitcli.classes.matching import ClassMatcher
from vitcli.errors import UsageError


@pytest.fixture
def twelve(tmp_path):
    """A model of twelve unnamed classes, folders 0 to 11 without 3, and the true logits."""
    model = FiveTensorModel(tmp_path / "m.safetensors", classes=12)
    truths = [label for label in range(12) if label != 3] * 4
    paths = [tmp_path / "data" / str(label) / f"{n}.png" for n, label in enumerate(truths)]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        smooth_picture(seed).save(path)
    return model, tmp_path / "data", truths, np.array(list(map(model.expected, paths)))


def test_metrics_match_scikit_learn(cli, twelve):
    model, data, truths, logits = twelve
    result, guesses = cli("eval", data, "-w", model, "--format", "json").json, logits.argmax(1)
    assert 0 < result["top1"] == metrics.accuracy_score(truths, guesses)
    assert result["top5"] == metrics.top_k_accuracy_score(truths, logits, k=5, labels=range(12))
    assert result["confusion"] == metrics.confusion_matrix(truths, guesses).tolist()
    expected = metrics.precision_recall_fscore_support(
        truths, guesses, average=None, zero_division=0
    )
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        close([score[name] for score in result["classes"]], values, 1e-12)
    scores = [mistake["score"] for mistake in result["mistakes"]]
    assert scores == sorted(scores, reverse=True) and len(scores) == (guesses != truths).sum()
    table = cli("eval", data, "-w", model, "--format", "table").out.decode()
    assert f"Top-1 {result['top1']:.2%}" in table and "Confusion matrix" in table


def test_unknown_classes_and_failures_are_in_plain_sight(cli, twelve):
    model, data, truths, _ = twelve
    shutil.copytree(data / "0", data / "zebra")
    (data / "1" / "broken.png").write_bytes(b"")
    cli("eval", data, "-w", model).refused("zebra", "--skip-unknown")
    run = cli("eval", data, "-w", model, "--skip-unknown", "--format", "table")
    assert run.code == 1
    for words in (f"on {len(truths)} pictures", "1 failed", "zebra (4)"):
        assert words in " ".join(run.out.decode().split())


def test_report_is_self_contained_and_keeps_names_as_text(cli, twelve, tmp_path):
    model, data, truths, logits = twelve
    hostile = "<script>alert(1)<\\script>\"'"
    (data / "0").rename(data / hostile)
    (tmp_path / "labels.txt").write_text("\n".join([hostile, *map(str, range(1, 12))]))
    page = tmp_path / "report.html"
    cli("eval", data, "-w", model, "--labels", tmp_path / "labels.txt", "--report", page).ok()
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page.read_text())
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) == (logits.argmax(1) != truths).sum()
    assert all(source.startswith("data:image/jpeg") for source in sources)
    assert not {"script", "link"} & {tag for tag, _ in tags} and hostile in texts


def test_imagenet_folders():
    matcher = ClassMatcher(list(imagenet_classes().values()))
    assert list(map(matcher.find, imagenet_classes())) == list(range(1000))
    names = "n01440764_tench", "Great_White_Shark", "n00000001", "unicorn"
    assert list(map(matcher.find, names)) == [0, 2, None, None]
    with pytest.raises(UsageError, match="134 or 517"):
        matcher.find("crane")
    assert ClassMatcher(["dog", "goldfish, Carassius auratus"]).find("n01443537") == 1
