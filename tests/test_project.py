"""The docs, the package and files from released versions."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT, SAMPLES, run_process


def test_command_reference_is_current():
    made = run_process(command=[sys.executable, ROOT / "docs" / "make_reference.py"]).ok()
    assert made.out.decode() == (ROOT / "docs" / "commands.md").read_text(), "run `make docs`"


def test_docs_link_to_files_and_flags_that_exist():
    reference = (ROOT / "docs" / "commands.md").read_text()
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        text = page.read_text()
        for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
            assert (page.parent / target).exists(), (page.name, target)
        for command in re.findall(r"^vitcli [^|#\n]*", text.replace("\\\n", ""), re.MULTILINE):
            for flag in re.findall(r" (--[a-z0-9-]+)", command):
                assert re.search(rf"{flag}\b", reference), (page.name, flag)


def test_users_get_no_major_version_that_transformers_keeps_from_these_tests():
    def allow_any_later(lines):
        plain = (r for r in map(Requirement, lines) if r.marker is None)
        return {canonicalize_name(r.name): "9999" in r.specifier for r in plain}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours, theirs = map(allow_any_later, (project["dependencies"], requires("transformers")))
    assert [name for name in ours if ours[name] and not theirs.get(name, True)] == []


def test_shell_completion():
    asked = {"_VITCLI_COMPLETE": "complete_bash", "COMP_WORDS": "vitcli cl", "COMP_CWORD": "1"}
    assert run_process(env=os.environ | asked).out.split() == [b"classify"]


@pytest.mark.downloads
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    shutil.copytree(ROOT / "vitcli", tmp_path / "repo" / "vitcli")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "repo")
    pip = sys.executable, "-m", "pip"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "./repo")
        requirement = next(tmp_path.glob("*.whl"))
    else:
        git = "git", "-C", "repo", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *step)
        requirement = f"git+file://{tmp_path}/repo"
    run(*pip, "install", "--no-deps", "--target", "site", requirement)
    # -S leaves out the hook that makes the checkout importable.
    paths = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    installed = run_process(
        *("eval", SAMPLES / "digits", "-w", SAMPLES / "digits.safetensors", "--report", "r.html"),
        command=[sys.executable, "-S", tmp_path / "site" / "bin" / "vitcli"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
    )
    assert installed.json["evaluated"] == 10
    assert all(
        (tmp_path / "site/vitcli" / name).exists()
        for name in ("py.typed", "checkpoints/imagenet.tsv")
    )
