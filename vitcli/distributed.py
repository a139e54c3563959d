"""The pipeline on Ray Data: one long-lived worker for each GPU or group of cores."""

import logging
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any
from unittest import mock

from vitcli.checkpoints import open_checkpoint
from vitcli.classifier import Classifier
from vitcli.engines import EngineOptions, open_engine
from vitcli.errors import UsageError, VitcliError
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import PAUSE, Source, is_url
from vitcli.pipeline import Row, run_pipeline
from vitcli.spec import Overrides

CORES_PER_WORKER = 8
MAX_CHUNK = 1024
CHUNKS_PER_WORKER = 8
# Set before Ray is imported, and inherited by a cluster that is started here.
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class Job:
    weights: str
    overrides: Overrides
    fingerprint: str
    options: EngineOptions
    loader: Loader
    embeddings: bool
    working_folder: str


class Worker:
    def __init__(self, job: Job) -> None:
        self.job, self.problem = job, None
        try:
            checkpoint = open_checkpoint(job.weights, **asdict(job.overrides))
            if checkpoint.fingerprint != job.fingerprint:
                raise UsageError(f"{job.weights}: differs between machines. Copy it to each.")
            self.engine = open_engine(checkpoint, job.options, job.embeddings)
        except VitcliError as error:  # Ray would restart a worker that fails here, for ever
            self.problem = error

    def __call__(self, chunk: dict[str, bytes]) -> dict[str, bytes]:
        return {"rows": pickle.dumps(self.problem or self._rows(pickle.loads(chunk["sources"])))}

    def _rows(self, sources: list[Source]) -> list[Row] | VitcliError:
        reachable = (
            source
            if is_url(source.path)
            else replace(source, path=os.path.join(self.job.working_folder, source.path))
            for source in sources
        )
        try:
            rows = run_pipeline(reachable, self.job.loader, self.engine)
            return [(source, answer) for source, (_, answer) in zip(sources, rows, strict=True)]
        except VitcliError as error:
            return error


@dataclass(frozen=True)
class RayRunner:
    """Pass it as `Classifier(..., runner=RayRunner(address))`. Rows come back in input order."""

    address: str = "local"

    def __call__(
        self, classifier: Classifier, sources: Iterable[Source], embeddings: bool
    ) -> Iterator[Row]:
        work = [source for source in sources if source is not PAUSE]
        if not work:
            return
        with connected(self.address) as ray:
            options, count, resources = plan_workers(ray.nodes(), classifier.options)
            checkpoint = classifier.checkpoint
            name = (
                os.path.abspath(checkpoint.name)
                if os.path.exists(checkpoint.name)
                else checkpoint.name
            )
            job = Job(
                name,
                checkpoint.overrides,
                checkpoint.fingerprint,
                options,
                classifier.loader,
                embeddings,
                os.getcwd(),
            )
            size = min(MAX_CHUNK, len(work) // (count * CHUNKS_PER_WORKER) + 1)
            chunks = [
                {"sources": pickle.dumps(work[at : at + size])} for at in range(0, len(work), size)
            ]
            del work
            ray.data.DataContext.get_current().execution_options.preserve_order = True
            answers = ray.data.from_items(chunks, override_num_blocks=len(chunks)).map(
                Worker,
                fn_constructor_args=(job,),
                compute=ray.data.ActorPoolStrategy(size=min(count, len(chunks))),
                **resources,
            )
            for batch in answers.iter_batches(
                batch_size=None, batch_format="pyarrow", prefetch_batches=0
            ):
                for rows in map(pickle.loads, batch["rows"].to_pylist()):
                    if isinstance(rows, VitcliError):
                        raise rows
                    yield from rows


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Ray, connected. A connection that the caller already has is used and left open."""
    os.environ.update(RAY_SETTINGS | (LOOPBACK_ONLY if address == "local" else {}))
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise UsageError("--ray needs Ray Data. Install vitcli with its `ray` extra.") from error
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            with without_cloud_probe():
                ray.init(
                    address, include_dashboard=False, log_to_driver=False, logging_level="error"
                )
        yield ray
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        if isinstance(error, VitcliError):
            raise
        cause = str(error).strip().splitlines()[-1:]
        raise UsageError(
            f"Ray at {address} failed: {''.join(cause)}. Check the address, and that every node "
            "has this version of vitcli. --resume continues the output."
        ) from error
    finally:
        if is_ours:
            ray.shutdown()


def without_cloud_probe() -> Any:
    """Keep a new cluster from starting its dashboard process, which vitcli does not need.

    Even with the dashboard and usage statistics off, it asks cloud metadata addresses who they are.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


def plan_workers(
    nodes: list[dict[str, Any]], options: EngineOptions
) -> tuple[EngineOptions, int, dict[str, int]]:
    """Each worker's options, their number, and what each reserves."""
    machines = [
        node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")
    ]
    gpu_machines = [machine for machine in machines if machine.get("GPU")]
    uses_gpus = options.device.startswith("cuda") or (
        options.device == "auto" and bool(gpu_machines)
    )
    if uses_gpus and gpu_machines:
        cores = max(1, min(int(machine["CPU"] // machine["GPU"]) for machine in gpu_machines))
        count = sum(int(min(machine["GPU"], machine["CPU"])) for machine in gpu_machines)
        threads, device = min(options.threads or cores, cores), "cuda"
    else:
        threads = options.threads or min([CORES_PER_WORKER, *(int(m["CPU"]) for m in machines)])
        count = 0 if uses_gpus else sum(int(machine["CPU"] // threads) for machine in machines)
        device = "cpu" if options.device == "auto" else options.device
    if not count:
        lacking = "a GPU" if uses_gpus else f"{threads} cores"
        raise UsageError(f"No node of the Ray cluster has {lacking}. Change --device or --threads.")
    options = replace(options, device=device, threads=threads, low_latency=False)
    return options, count, {"num_cpus": threads, "num_gpus": int(uses_gpus)}
