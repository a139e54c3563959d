"""The recipes of the docs, run as they are written."""

import re
import shutil
import subprocess

import duckdb
import onnxruntime
import pytest
from support import ROOT, close, noise_picture

from vitcli import Classifier

# More than DuckDB looks at to guess the columns.
ANSWERS = 21_000


def recipes(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    return blocks


@pytest.fixture
def label(cli, tmp_path, model, monkeypatch):
    """The label of every answer in files that end with an error record."""
    monkeypatch.chdir(tmp_path)
    noise_picture().save("a.png")
    (tmp_path / 'b, "c".png').touch()
    (tmp_path / "names.txt").write_text("\n".join(f"00{index}" for index in range(5)))
    for name in ("results.jsonl", "results.csv"):
        flags = "--top-k", 3, "--labels", "names.txt", "--no-compile", "-o", name
        cli("classify", "a.png", 'b, "c".png', "-w", model, *flags)
        *header, answer, error = (tmp_path / name).read_text().splitlines(keepends=True)
        (tmp_path / name).write_text("".join([*header, answer * ANSWERS, error]))
    return f"00{next(Classifier(model, compile=False).classify('a.png')).logits.argmax()}"


def test_pandas_and_duckdb(label):
    for recipe in recipes("results.md", "python"):
        exec(recipe, names := {})
        assert list(names["failed"]["path"]) == ['b, "c".png']
        assert names["counts"].to_dict() == {label: ANSWERS}
    for recipe in recipes("results.md", "sql"):
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            _, failed, counts = (database.execute(q).fetchall() for q in recipe.split(";")[:-1])
        assert [path for path, _ in failed] == ['b, "c".png']
        assert counts == [(label, ANSWERS)]


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_jq(label):
    commands = recipes("results.md", "sh")[-1].splitlines()
    failed, answered = (subprocess.check_output(line, shell=True, text=True) for line in commands)
    assert failed.startswith('b, "c".png\t') and failed.count("\n") == 1
    assert answered.count(f"a.png\t{label}\t") == ANSWERS


def test_onnx_runtime(cli, tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise_picture().save("apple.png")
    cli("export", "-w", model, "-o", "fruit.onnx").ok()
    onnxruntime.disable_telemetry_events()
    exec(*recipes("exporting.md", "python"), names := {})
    close(names["logits"][0], model.expected("apple.png"))
