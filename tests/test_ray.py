import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import close, json_lines, run_process, start_process, wait_until, write_pictures

from vitcli.distributed import DEADLY, LOOPBACK_ONLY, plan_workers
from vitcli.engines import EngineOptions
from vitcli.errors import UsageError


@pytest.fixture(scope="module")
def cluster():
    script = Path(__file__).with_name("ray_cluster.py")
    with subprocess.Popen(
        [sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as nodes:
        address = nodes.stdout.readline().decode().strip()
        assert address.startswith("127.0.0.1:")
        yield address, nodes.pid


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                yield child
                yield from descendants(child)


def workers_under(pid):
    return [
        child
        for child in descendants(pid)
        if b"ray::Worker" in Path(f"/proc/{child}/cmdline").read_bytes()
    ]


def assert_same(records, expected, field):
    assert [(r["path"], r.get("error")) for r in records] == [
        (r["path"], r.get("error")) for r in expected
    ]
    close(*([r[field] for r in side if field in r] for side in (records, expected)))


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
def test_two_nodes_lose_and_repeat_nothing_when_a_worker_is_killed(cli, cluster, model, tmp_path):
    address, pid = cluster
    paths, output = write_pictures(tmp_path / "many", 60), tmp_path / "out.jsonl"
    (tmp_path / "many" / "00007.png").write_bytes(b"")
    (listing := tmp_path / "list").write_text("\n".join(paths * 200))
    expected = cli("classify", "-", "-w", model, stdin=listing.read_bytes()).records
    command = "classify", "-", "-w", model, "--ray", address, "-o", output
    with (
        listing.open() as stdin,
        start_process(*command, stdin=stdin, env=os.environ | LOOPBACK_ONLY) as driver,
    ):
        wait_until(lambda: output.exists() and output.stat().st_size, 180)
        wait_until(lambda: len(workers_under(pid)) == 2, 180)  # one may start after the other
        os.kill(workers_under(pid)[0], signal.SIGKILL)
        written_by_then = output.read_bytes().count(b"\n")
        out, err = driver.communicate(timeout=180)
    assert written_by_then < len(expected) / 2
    assert (driver.returncode, out) == (1, b""), err
    assert_same(json_lines(output.read_bytes()), expected, "logits")


def test_deadly_picture_gets_a_record_and_deadly_model_an_error(cli, cluster, model, tmp_path):
    paths = write_pictures(tmp_path / "many", 40)
    expected = cli("classify", tmp_path / "many", "-w", model).records
    run = run_process(
        *(cluster[0], model, tmp_path / "many", paths[7]),
        command=[sys.executable, Path(__file__).with_name("ray_deaths.py")],
        env=os.environ | LOOPBACK_ONLY,
    )
    *records, at_start, other_weights = run.ok().records
    assert "Traceback" not in run.err
    assert records.pop(7) == {"path": paths[7], "error": DEADLY}
    assert_same(records, expected[:7] + expected[8:], "logits")
    assert "died while they loaded it" in at_start
    assert other_weights == f"{model.path}: differs between machines. Copy it to each."


def test_local_cluster_resumes_embeddings(cli, model, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("embed", "photos/a.png", "-w", model, "-o", "out.jsonl").ok()
    run = run_process(
        "embed", "photos", "-w", model, "-o", "out.jsonl", "--resume", "--ray", "local"
    )
    assert run.ok().out == b"" and "5 done" in run.err
    assert_same(
        json_lines(Path("out.jsonl").read_bytes()),
        cli("embed", "photos", "-w", model).records,
        "embedding",
    )


def test_one_worker_for_each_gpu_or_group_of_cores():
    def planned(machines, **options):
        nodes = [{"Alive": True, "Resources": resources} for resources in machines]
        chosen, count, reserved = plan_workers(nodes, EngineOptions(**options))
        return chosen.device, count, reserved["num_cpus"], reserved["num_gpus"]

    mixed = [{"CPU": 32.0, "GPU": 4.0}, {"CPU": 16.0}, {}]
    assert planned(mixed) == ("auto", 4, 8, 1)  # a "GPU" may be Apple's or Intel's
    assert planned(mixed, device="cuda:1") == ("cuda", 4, 8, 1)
    assert planned(mixed, device="cpu") == ("cpu", 6, 8, 0)
    assert planned(mixed[1:], threads=5) == ("cpu", 3, 5, 0)
    with pytest.raises(UsageError, match="a GPU"):
        planned(mixed[1:], device="cuda")
