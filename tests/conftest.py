import os
import signal
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import pytest
import torch
from hypothesis import settings
from support import Cli, FiveTensorModel, noise_picture

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# A shell starts background jobs with Ctrl-C ignored, and vitcli would respect that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["VITCLI_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VITCLI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cli(capfdbinary, monkeypatch):
    return Cli(capfdbinary, monkeypatch)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return FiveTensorModel(tmp_path_factory.mktemp("model") / "model.safetensors")


@pytest.fixture
def photos(tmp_path):
    """Six pictures in nested folders, and their paths in the order of a walk."""
    names = ["a.png", "b/c.jpg", "b/d/e.PNG", "b/f.webp", "g.bmp", "h.png"]
    paths = [tmp_path / "photos" / name for name in names]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        noise_picture(seed, 20 + seed, 30).save(path)
    return tmp_path / "photos", list(map(str, paths))
