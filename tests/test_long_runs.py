"""Pipes, signals, odd names and resuming."""

import os
import pty
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow.parquet
import pytest
from support import (
    FiveTensorModel,
    close,
    csv_rows,
    json_lines,
    noise_picture,
    read_records,
    run_process,
    start_process,
    wait_until,
    write_pictures,
)

ODD_NAMES = [
    'a,"b".png',
    "line\nbreak\r.png",
    "[red]x[bold].png",
    "\x1b[2Jescape.png",
    "=1+1.png",
    "-2.png",
    "@x é 猫.png",
    os.fsdecode(b"latin\xe9.png"),
]


@pytest.fixture
def odd_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(ODD_NAMES):
        noise_picture(seed).save(name)
    return b"\0".join(map(os.fsencode, ODD_NAMES))


def test_path_lists(cli, model, photos):
    first, second = photos[1][:2]
    text = f"\ufeff{first}\r\n\r\n \n{second}\n{first}".encode()
    records = cli("classify", "-", "-w", model, stdin=text).ok().records
    assert [record["path"] for record in records] == [first, second, first]
    cli("classify", "-", "-w", model, stdin=b"a\0b\0").refused("--null")
    cli("classify", "-", "-w", model, stdin=first.encode("utf-16")).refused("UTF-16")
    cli("classify", "-", "-w", model, stdin=Path(first).read_bytes()).refused("/dev/stdin")


def test_odd_names_survive_every_format(cli, model, odd_names):
    def output(*flags):
        return cli("classify", "-", "--null", "-w", model, *flags, stdin=odd_names).ok().out

    assert [record["path"] for record in json_lines(output())] == ODD_NAMES
    Path("labels.txt").write_text("=cmd()\n+b\n-c\n@d\n[red]\x1b]0;e")
    rows = csv_rows(output("--format", "csv", "--top-k", 5, "--labels", "labels.txt"))
    assert all(
        os.path.samefile(row["path"], name) for row, name in zip(rows, ODD_NAMES, strict=True)
    )
    texts = [cell for row in rows for key, cell in row.items() if key.startswith(("path", "label"))]
    assert not [cell for cell in texts if cell[0] in "=+-@"]
    table = output("--format", "table", "--top-k", 5, "--labels", "labels.txt")
    assert b"\x1b" not in table and b"[red]x[bold].png" in table and b"[red]\\x1b" in table
    output("-o", "out.parquet")
    stored = pyarrow.parquet.read_table("out.parquet").to_pylist()
    assert [os.fsdecode(row["path_bytes"] or row["path"]) for row in stored] == ODD_NAMES


def test_co_process_is_answered_path_by_path(model, photos):
    with start_process("classify", "-", "-w", model) as process:
        for path in photos[1][:3]:
            process.stdin.write(path.encode() + b"\n")
            process.stdin.flush()
            close(json_lines(process.stdout.readline())[0]["logits"], model.expected(path))
        process.stdin.close()
        assert process.wait(30) == 0


def test_picture_bytes_on_stdin(model, photos):
    path = photos[1][1]
    run = run_process("classify", "/dev/stdin", "-w", model, input=Path(path).read_bytes())
    close(run.ok().records[0]["logits"], model.expected(path))


def test_closed_pipe_ends_quietly(model, photos):
    with start_process("classify", *photos[1] * 300, "-w", model, "-q") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(30), process.stderr.read()) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk(cli, model, photos):
    cli("classify", photos[0], "-w", model, "-o", "/dev/full").refused("/dev/full", "No space")
    with open("/dev/full", "wb") as full:
        process = start_process("classify", photos[0], "-w", model, stdout=full)
        errors = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 2 and errors.count("No space") == 1


def test_terminal_gets_a_table_and_a_bar(model, photos):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    process = start_process(
        "classify", photos[0], "-w", model, stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait(30) == 0
    assert b"logit" in screen and b"Pictures" in screen and b"6/6" in screen


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopped_run_resumes(cli, model, tmp_path, stop):
    paths, output = write_pictures(tmp_path / "many", 40), tmp_path / "out.jsonl"
    with start_process("classify", "-", "-w", model, "-o", output) as process:
        process.stdin.write("".join(f"{path}\n" for path in paths[:25]).encode())
        process.stdin.flush()
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") == 25)
        cli("classify", *paths, "-w", model, "-o", output, "--resume").refused("another run")
        process.send_signal(stop)
        if stop == signal.SIGINT:
            assert process.wait(30) == 130 and b"--resume" in process.stderr.read()
    assert (
        "25 were already"
        in cli("classify", tmp_path / "many", "-w", model, "-o", output, "--resume").ok().err
    )
    assert [record["path"] for record in read_records(output)] == paths


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_resume_from_a_cut_anywhere(cli, model, odd_names, name):
    command, output = ("classify", "-", "--null", "-w", model, "-o", name, "--resume"), Path(name)
    cli(*command, stdin=odd_names).ok()
    whole = output.read_bytes()
    inside_a_name = whole.index(b"break")
    for length in (3, inside_a_name, len(whole) - 1, *range(0, len(whole) + 1, 97), len(whole)):
        output.write_bytes(whole[:length])
        cli(*command, stdin=odd_names).ok()
        assert output.read_bytes() == whole


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_resume_retries_failures_and_adds_new_files(
    cli, model, photos, tmp_path, monkeypatch, name
):
    (folder, paths), output = photos, tmp_path / name
    for broken in ("0.png", "z.png"):
        (folder / broken).write_bytes(b"")
    assert cli("classify", folder, "-w", model, "-o", output).code == 1
    for new in ("0.png", "new.png"):
        noise_picture().save(folder / new)
    monkeypatch.chdir(tmp_path)  # the same files under another spelling
    assert cli("classify", "./photos/", "-w", model, "-o", output, "--resume").code == 1
    records = read_records(output)
    added = [f"./photos/{name}" for name in ("0.png", "new.png", "z.png")]
    assert [record["path"] for record in records] == paths + added
    assert [bool(record.get("error")) for record in records] == [False] * 8 + [True]


def test_resume_refuses_to_mix(cli, model, photos, tmp_path):
    folder, output = photos[0], tmp_path / "out.jsonl"
    other = FiveTensorModel(tmp_path / "other.safetensors", seed=1)
    cli("classify", folder, "-w", model, "-o", output).ok()
    before, resume = output.read_bytes(), (folder, "-o", output, "--resume", "-w")
    cli("classify", *resume, other).refused("differs in its model")
    for flags in (["--mean", 0.5], ["--num-heads", 4], ["--dtype", "bfloat16"]):
        cli("classify", *resume, model, *flags).refused("differs")
    cli("embed", *resume, model).refused("other fields")
    cli("classify", *resume, model, "--top-k", 1).refused("other fields")
    assert output.read_bytes() == before
    output.write_bytes(cli("classify", folder, "-w", other).out)
    cli("classify", *resume, model).refused("another file")
    output.write_text("my notes")
    cli("classify", *resume, model).refused("not vitcli's")


def test_output_never_destroys(cli, model, photos, tmp_path):
    (folder, paths), output = photos, tmp_path / "out.csv"
    output.write_text("precious")
    classify = partial(cli, "classify", "--overwrite")
    (tmp_path / "empty").mkdir()
    classify(folder, "-w", tmp_path / "typo.safetensors", "-o", output).refused("typo")
    classify(tmp_path / "empty", "-w", model, "-o", output).refused("no images")
    classify(folder, "-w", model, "-o", output, "--device", "cuda:99").refused("cuda:99")
    assert output.read_text() == "precious"
    classify(folder, "-w", model, "-o", paths[1], "--format", "csv").refused("picture")
    classify(folder, "-w", model, "-o", model, "--format", "csv").refused("input")
    with output.open() as listing:
        run_process("classify", "-", "-w", model, "-o", output, stdin=listing).refused("input")


def test_shards_are_disjoint_complete_and_stable(cli, model, tmp_path):
    def parts():
        runs = (cli("classify", tmp_path, "-w", model, "--shard", f"{i}/3").ok() for i in (1, 2, 3))
        return [[record["path"] for record in run.records] for run in runs]

    paths, before = write_pictures(tmp_path / "b", 30), parts()
    assert sorted(path for part in before for path in part) == paths and all(before)
    write_pictures(tmp_path / "a", 7)
    assert [[path for path in part if path in paths] for part in parts()] == before
    assert sorted(
        len(cli("classify", paths[0], "-w", model, "--shard", f"{i}/2").ok().records)
        for i in (1, 2)
    ) == [0, 1]


def test_a_picture_inside_a_named_folder_is_answered_once(cli, model, photos):
    folder, paths = photos
    like_find = "\n".join(map(str, [folder, *sorted(folder.rglob("*"))])).encode()
    assert [r["path"] for r in cli("classify", "-", "-w", model, stdin=like_find).records] == paths
    assert [r["path"] for r in cli("classify", paths[0], folder, "-w", model).records] == paths
