"""URLs, against a real S3-compatible server on loopback: `rclone serve s3`."""

import os
import shutil
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import close, free_port, noise_picture, run_process, wait_until, write_pictures

RCLONE = os.environ.get("RCLONE") or shutil.which("rclone")
S3_PAGE = 1000

pytestmark = pytest.mark.skipif(
    not RCLONE, reason="needs rclone 1.65 or later on PATH or in RCLONE"
)


@pytest.fixture
def store(tmp_path):
    (bucket := tmp_path / "served" / "bucket").mkdir(parents=True)
    port = free_port()
    serve = [RCLONE, "serve", "s3", bucket.parent, "--addr", f"127.0.0.1:{port}", "--config", ""]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*serve, "--auth-key", "key,secret", "--quiet"]) as server:
        try:
            wait_until(is_listening)
            yield SimpleNamespace(bucket=bucket, environment=environment)
        finally:
            server.kill()


def test_paged_listing(store, model):
    paths = write_pictures(store.bucket / "photos", S3_PAGE + 30)
    paths += write_pictures(store.bucket / "photos" / "more", 2)
    noise_picture().save(last := store.bucket / "photos" / "no suffix", "PNG")
    (store.bucket / "photos" / "notes.txt").write_text("hello")
    run = run_process("classify", "s3://bucket/photos", "-w", model, env=store.environment).ok()
    urls = [f"s3://bucket/{Path(path).relative_to(store.bucket)}" for path in (*paths, last)]
    assert [record["path"] for record in run.records] == urls
    close(run.records[-2]["logits"], model.expected(paths[-1]))
    assert "1 not a picture" in run.err


def test_failed_read_is_a_record_and_is_retried(store, model, tmp_path):
    paths = write_pictures(store.bucket, 2)
    listed = b"s3://bucket/00000.png\ns3://bucket/gone.png\ns3://nowhere/x\ns3://bucket/00001.png\n"
    run = run_process("classify", "-", "-w", model, input=listed, env=store.environment)
    assert run.code == 1 and ["error" in record for record in run.records] == [
        False,
        True,
        True,
        False,
    ]
    close(run.records[3]["logits"], model.expected(paths[1]))
    refused = store.environment | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    command = (
        "classify",
        "s3://bucket/00000.png",
        "-w",
        model,
        "-o",
        tmp_path / "out.jsonl",
        "--resume",
    )
    assert run_process(*command, env=refused).code == 1
    run_process(*command, "--sort-into", tmp_path / "sorted", env=store.environment).ok()
    assert [path.read_bytes() for path in tmp_path.glob("sorted/*/*")] == [
        Path(paths[0]).read_bytes()
    ]
