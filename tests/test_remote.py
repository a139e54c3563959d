"""URLs, against a real S3-compatible server on loopback: `rclone serve s3`."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import (
    close,
    free_port,
    noise_picture,
    read_records,
    run_process,
    wait_until,
    write_pictures,
)

from vitcli.images import remote

RCLONE = os.environ.get("RCLONE") or shutil.which("rclone")
S3_PAGE = 1000


def environment_for(port):
    """No credentials, and no place to look for any."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_"))} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }


@pytest.fixture
def store(tmp_path):
    if not RCLONE:
        pytest.skip("needs rclone 1.65 or later on PATH or in RCLONE")
    (bucket := tmp_path / "served" / "bucket").mkdir(parents=True)
    port = free_port()
    serve = [RCLONE, "serve", "s3", bucket.parent, "--addr", f"127.0.0.1:{port}", "--config", ""]
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
    environment = environment_for(port) | keys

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


def test_public_bucket_with_many_connections_and_one_request_each(model, photos):
    count, asked = 16, []
    picture, together = Path(photos[1][0]).read_bytes(), threading.Barrier(count, timeout=60)

    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.command, self.path, self.headers["Authorization"]))
            together.wait()
            self.send_response(200)
            self.send_header("Content-Length", str(len(picture)))
            self.end_headers()
            self.wfile.write(picture)

        do_HEAD = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = count

    names = [f"bucket/{index:02}.png" for index in range(count)]
    with Server(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        run = run_process(
            *("classify", *(f"s3://{name}" for name in names), "-w", model, "--threads", 2),
            env=environment_for(server.server_port),
        )
        server.shutdown()
    assert len(run.ok().records) == count
    assert sorted(asked) == [("GET", f"/{name}", None) for name in names]


def test_private_bucket_without_credentials_says_so(store, model):
    write_pictures(store.bucket, 1)
    nameless = {k: v for k, v in store.environment.items() if not k.endswith(("_KEY", "_KEY_ID"))}
    run = run_process("classify", "s3://bucket/00000.png", "-w", model, env=nameless)
    assert "no AWS credentials were found" in run.records[0]["error"]


def test_keys_with_two_colons(store, model):
    paths = write_pictures(store.bucket / "a::b", 1)
    run = run_process("classify", "s3://bucket/a::b", "-w", model, env=store.environment).ok()
    assert [record["path"] for record in run.records] == ["s3://bucket/a::b/00000.png"]
    close(run.records[0]["logits"], model.expected(paths[0]))


STAMPS = """
import json
from vitcli.images import remote
store, path = remote._locate("s3://bucket/a.png")
for content in (b"one", b"two"):
    store.pipe_file(path, content)
    print(json.dumps([remote.list_folder("s3://bucket")[0].stamp, remote.stamp("s3://bucket/a.png")]))
"""


def test_stamps_of_s3_agree_and_change_with_the_object(store):
    run = run_process(command=[sys.executable, "-c", STAMPS], env=store.environment)
    (listed, asked), (listed_later, asked_later) = run.ok().records
    assert listed == asked != listed_later == asked_later


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_stamps_without_an_etag(tmp_path, protocol):
    folder = f"{protocol}://{tmp_path}"
    filesystem, path = remote._locate(url := f"{folder}/a.png")
    filesystem.pipe_file(path, b"one")
    assert remote.list_folder(folder) == [("a.png", False, before := remote.stamp(url))]
    filesystem.pipe_file(path, b"two")
    if protocol == "file":  # both writes may fall in one tick of its clock
        os.utime(path, (1e9, 1e9))
    assert remote.stamp(url) != before


@pytest.mark.parametrize("inputs", [["s3://bucket"], [f"s3://bucket/0000{n}.png" for n in (0, 1)]])
def test_resume_notices_a_replaced_object(store, model, tmp_path, inputs):
    paths, output = write_pictures(store.bucket, 2), tmp_path / "out.jsonl"
    command = "classify", *inputs, "-w", model, "-o", output, "--resume"
    run_process(*command, env=store.environment).ok()
    noise_picture(9, 30, 30).save(paths[0])
    assert "1 done" in run_process(*command, env=store.environment).ok().err
    close([r["logits"] for r in read_records(output)], list(map(model.expected, paths[::-1])))
