"""A process without memory, threads or standard streams ends with a clear error."""

import sys
import threading

import numpy as np
import pytest
import torch
from support import VITCLI, json_lines, run_process

needs_shell = pytest.mark.skipif(sys.platform == "win32", reason="closes streams with sh")


def closing(redirection, *arguments):
    return run_process(*arguments, command=["sh", "-c", f'exec "$@" {redirection}', "sh", *VITCLI])


def openvino_tensor():
    openvino = pytest.importorskip("openvino")
    openvino.Tensor(openvino.Type.u8, [1 << 60])


def thread_with_huge_stack():
    usual = threading.stack_size(1 << 60)
    try:
        threading.Thread().start()
    finally:
        threading.stack_size(usual)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.empty(1 << 60, "u1"),
        lambda: torch.empty(1 << 58),
        openvino_tensor,
        thread_with_huge_stack,
    ],
)
def test_failed_allocations(cli, model, photos, monkeypatch, allocate):
    monkeypatch.setattr("vitcli.engines.loaded.open_engine", lambda *_: allocate())
    cli("classify", photos[0], "-w", model).refused("memory", "--threads")


@needs_shell
def test_closed_stdout_or_stdin_is_an_error(model, photos):
    for command in (["classify", photos[0], "-w", model], ["inspect", model], ["--version"]):
        closing(">&-", *command).refused("stdout", "closed")
    closing("<&-", "classify", "-", "-w", model).refused("stdin")


@needs_shell
def test_data_and_notes_stay_apart_with_closed_streams(model, photos, tmp_path):
    command, output = ("classify", photos[0], "-w", model), tmp_path / "out.jsonl"
    closing("<&- >&- 2>&-", *command, "-o", output).ok()
    for records in (json_lines(output.read_bytes()), closing("2>&-", *command).ok().records):
        assert [record["path"] for record in records] == photos[1]
    closing("2>&-", "inspect", tmp_path / "absent").refused()
