"""One rule for every output: what exists is kept, and a file has one writer."""

import errno
import json
import os
import signal
import sys

import pyarrow.parquet
import pytest
from support import SAMPLES, start_process, wait_until, write_classes, write_pictures

from vitcli.output import parquet
from vitcli.output.writer import Writer
from vitcli.storage.atomic import writing

DIGITS = SAMPLES / "digits", "-w", SAMPLES / "digits.safetensors"


def stored(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    return json.loads(path.read_bytes())


@pytest.mark.parametrize(
    "command",
    [
        *(("classify", *DIGITS, "-o", f"out.{end}") for end in ("jsonl", "json", "csv", "parquet")),
        ("classify", *DIGITS, "--sort-into", "sorted", "--dry-run", "-o", "out.csv"),
        ("embed", *DIGITS, "-o", "out.jsonl"),
        ("eval", *DIGITS, "--report", "out.html"),
        ("optimize", "data", *DIGITS[1:], "--no-merge", "--agreement", 0.5, "-o", "m.safetensors"),
        ("train", "data", "-w", DIGITS[2], "--epochs", 2, "-o", "out.safetensors"),
    ],
    ids=lambda command: f"{command[0]} {command[-1]}",
)
def test_an_existing_output_needs_overwrite(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "data", count=14)
    (output := tmp_path / command[-1]).write_text("precious")
    output.chmod(0o600)
    cli(*command).refused(command[-1], "--overwrite")
    assert output.read_text() == "precious"
    cli(*command, "--overwrite").ok()
    assert output.stat().st_size > 99 and output.stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.glob(".vitcli-*"))


def test_an_empty_file_and_a_link_are_written_through(cli, tmp_path):
    (real := tmp_path / "real.json").touch()
    (link := tmp_path / "link.json").symlink_to(real)
    cli("classify", *DIGITS, "-o", link).ok()
    assert link.is_symlink() and len(stored(real)) == 10


def test_a_name_that_promises_another_format_is_refused(cli, tmp_path):
    for name in ("out.xlsx", "out.html", "out.jsonl.gz"):
        cli("classify", *DIGITS, "-o", tmp_path / name).refused(name, "--format")
    cli("eval", *DIGITS, "--report", tmp_path / "out.pdf").refused(".html")
    cli("optimize", *DIGITS, "-o", tmp_path / "out.onnx").refused(".safetensors")
    assert not list(tmp_path.iterdir())
    cli("classify", *DIGITS, "-o", tmp_path / "out.txt", "--format", "csv").ok()


@pytest.mark.parametrize(
    ("name", "stop"),
    [("out.json", signal.SIGKILL), ("out.parquet", signal.SIGKILL), ("out.json", signal.SIGHUP)],
)
def test_a_stopped_run_leaves_the_old_file_and_has_no_rival(cli, model, photos, name, stop):
    folder, paths = photos
    command = "-w", model, "-o", (output := folder.parent / name), "--overwrite"
    cli("classify", folder, *command).ok()
    before = output.read_bytes()
    with start_process("classify", "-", *command) as process:
        process.stdin.write(f"{paths[0]}\n".encode())
        process.stdin.flush()
        wait_until(lambda: list(folder.parent.glob("*.partial")))
        cli("classify", folder, *command).refused("another run")
        process.send_signal(stop)
        process.wait(30)
    assert output.read_bytes() == before
    cli("classify", paths[0], *command).ok()
    assert len(stored(output)) == 1 and not list(folder.parent.glob(".vitcli-*"))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_inside_a_row_group_loses_no_row(cli, model, tmp_path, monkeypatch, stop):
    paths, output = write_pictures(tmp_path / "many", 30), tmp_path / "out.parquet"
    write_table = pyarrow.parquet.ParquetWriter.write_table

    def signalled(*arguments):
        signal.raise_signal(stop)
        write_table(*arguments)

    monkeypatch.setattr(parquet, "MAX_ROWS_PER_GROUP", 10)
    monkeypatch.setattr(pyarrow.parquet.ParquetWriter, "write_table", signalled)
    run = cli("classify", tmp_path / "many", "-w", model, "-o", output)
    assert run.code == 130 and "after 10 pictures" in run.err
    assert [record["path"] for record in stored(output)] == paths[:10]


def test_a_full_disk_leaves_no_broken_file(cli, tmp_path, monkeypatch):
    def full(writer, record):
        writer.stream.write(record[:9])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Writer, "emit", full)
    cli("classify", *DIGITS, "-o", tmp_path / "out.json").refused("out.json", "No space")
    assert not list(tmp_path.iterdir())


def test_windows_reports_a_closed_pipe_as_an_invalid_argument(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(BrokenPipeError), writing("stdout"):
        raise OSError(errno.EINVAL, "Invalid argument")
