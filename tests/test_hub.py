"""Hub names, through the hub's own client and a stand-in server on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from support import SAMPLES, free_port, run_process
from tiny_checkpoints import save, save_adapter

COMMIT = "a" * 40
WEIGHTS = (SAMPLES / "digits.safetensors").read_bytes()


@pytest.fixture
def hub(tmp_path):
    state = SimpleNamespace(files={"model.safetensors": WEIGHTS}, asked=[], refuse=lambda _: None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            state.asked.append(path)
            status, code = state.refuse(path) or (200, "")
            if "/resolve/" in path:
                content = state.files[path.rpartition("/")[2]]
            elif "/tree/" in path:
                listed = [
                    {"type": "file", "path": name, "size": len(content), "oid": COMMIT}
                    for name, content in state.files.items()
                ]
                content = json.dumps(listed).encode()
            else:
                siblings = [{"rfilename": name} for name in state.files]
                content = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        state.inspect = lambda name="a/b", **more: run_process(
            "inspect", name, env=environment | more
        )
        yield state
        server.shutdown()


def test_downloaded_model_needs_no_hub(hub):
    hub.files["config.json"] = hub.files["preprocessor_config.json"] = b"{}"
    first = hub.inspect().ok()
    hub.asked.clear()
    assert hub.inspect().ok().out == first.out
    assert not hub.asked


def test_adapter_is_downloaded_once(hub, tmp_path):
    save_adapter(save("vit", tmp_path / "base")[0], tmp_path / "lora", tmp_path / "base")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "lora").iterdir()}
    assert b"adapter_model.safetensors over" in hub.inspect().ok().out
    hub.asked.clear()
    hub.inspect().ok()
    assert not hub.asked


@pytest.mark.parametrize(
    ("where", "answer", "cause"),
    [
        ("/resolve/", (403, "GatedRepo"), "it is gated"),
        ("/", (404, "RepoNotFound"), "no such model"),
        ("/", (404, "RevisionNotFound"), "no revision v2"),
        ("/", (418, ""), "418"),
    ],
)
def test_errors_keep_their_cause(hub, where, answer, cause):
    hub.refuse = lambda path: where in path and answer
    hub.inspect("a/b@v2").refused("a/b", cause)


def test_no_connection_is_named_also_after_half_a_download(hub):
    hub.inspect(HF_HUB_OFFLINE="1").refused("offline mode is on")
    hub.files["config.json"] = b"{}"
    hub.refuse = lambda path: path.endswith(".safetensors") and (403, "GatedRepo")
    hub.inspect().refused("it is gated")
    hub.inspect(HF_HUB_OFFLINE="1").refused("offline mode is on")
    hub.inspect(HF_ENDPOINT=f"http://127.0.0.1:{free_port()}").refused("refused")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "swin"}, "'swin'"),
        ({"model_type": "vit", "hidden_act": "relu"}, "'relu'"),
        ({"architecture": "resnet50"}, "'resnet50'"),
        ({"model_cfg": {"vision_cfg": {"timm_model_name": "convnext"}}}, "'convnext'"),
    ],
)
def test_unsupported_model_is_refused_before_its_weights(hub, config, cause):
    hub.files["config.json"] = json.dumps(config).encode()
    hub.inspect().refused(f"{cause} is not supported")
    assert not [path for path in hub.asked if path.endswith(".safetensors")]
