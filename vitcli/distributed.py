"""The pipeline on Ray: one long-lived worker for each GPU or group of cores."""

import heapq
import math
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from unittest import mock

from vitcli.checkpoints import open_checkpoint
from vitcli.engines import EngineOptions, LoadedModel, Outputs
from vitcli.engines.checks import Checks, Criterion
from vitcli.engines.pipeline import Row
from vitcli.errors import UsageError, VitcliError
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import PAUSE, Source, is_url
from vitcli.spec import Overrides
from vitcli.storage.identity import Identity

Answer = tuple[Identity, Outputs | str]

CORES_PER_WORKER = 8
MAX_CHUNK = 1024
CHUNKS_PER_WORKER = 8
# A chunk whose worker died is cut into this many, so two deaths single out one picture.
PIECES = 32
# One death may be the machine's doing.
MAX_DEATHS = 2
DEADLY = (
    f"was being read or run each of {MAX_DEATHS} times that a Ray worker died. "
    "Check the file, or give the workers more memory."
)
# Set before Ray is imported, and inherited by a cluster that is started here.
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # the first worker's error speaks for the others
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
    working_folder: str

    @classmethod
    def of(cls, model: LoadedModel, options: EngineOptions) -> "Job":
        """With names that hold in a worker's own working folder."""
        checkpoint, name = model.checkpoint, model.checkpoint.name
        name = os.path.abspath(name) if os.path.exists(name) else name
        overrides = replace(checkpoint.overrides, base=checkpoint.base)
        return cls(name, overrides, checkpoint.fingerprint, options, model.loader, os.getcwd())


class Worker:
    def __init__(self, job: Job) -> None:
        self.job = job

    @cached_property
    def model(self) -> LoadedModel:
        job = self.job
        checkpoint = open_checkpoint(job.weights, job.overrides)
        if checkpoint.fingerprint != job.fingerprint:
            raise UsageError(f"{job.weights}: differs between machines. Copy it to each.")
        return LoadedModel(checkpoint, job.loader, job.options)

    def answers(self, sources: list[Source], criterion: Criterion | None) -> bytes:
        """With an optimised model, each chunk is checked as a run of its own."""
        checks = Checks.begin(criterion, self.model.spec.stages) if criterion else None
        folder = self.job.working_folder
        reachable = (
            s if is_url(s.path) else replace(s, path=os.path.join(folder, s.path)) for s in sources
        )
        rows = self.model.rows(reachable, checks)
        # Arrays that Ray itself carries are read-only, and pin its store while they are kept.
        answers = [(source.identity, answer) for source, answer in rows]
        counts = checks and (checks.answered, checks.spot_checks, checks.expected_loss)
        return pickle.dumps((answers, counts))


class Chunk(NamedTuple):
    start: int
    stop: int
    deaths: int = 0
    """Of workers that had this one picture alone, or, with no picture, that were starting."""

    def cut(self, size: int) -> list["Chunk"]:
        return [Chunk(at, min(at + size, self.stop)) for at in range(self.start, self.stop, size)]


class Pool:
    """Workers with one chunk each at a time, so that a death points at its pictures."""

    def __init__(
        self, ray: Any, job: Job, count: int, resources: dict[str, int], checks: Checks | None
    ) -> None:
        self._ray, self._job, self._count, self._checks = ray, job, count, checks
        self._worker_class = ray.remote(**resources)(Worker)
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Chunk]] = {}
        for _ in range(count):
            self._start_worker()

    def rows(self, work: list[Source]) -> Iterator[Row]:
        size = min(MAX_CHUNK, len(work) // (self._count * CHUNKS_PER_WORKER) + 1)
        if self._checks:  # the records must not depend on the cluster
            size = MAX_CHUNK
        waiting, written = Chunk(0, len(work)).cut(size), 0
        done: dict[int, list[Answer]] = {}
        while written < len(work):
            horizon = written + 4 * self._count * size  # bounds what waits behind a slow chunk
            while self._idle and waiting and waiting[0].start < horizon:
                chunk = heapq.heappop(waiting)
                self._submit(self._idle.pop(), chunk, work[chunk.start : chunk.stop])
            if answers := done.pop(written, None):
                for at, (identity, answer) in enumerate(answers, written):
                    yield replace(work[at], identity=identity), answer
                written += len(answers)
            # After writing, look without waiting: the next chunk may be done too.
            for call in self._ray.wait(list(self._busy), timeout=0 if answers else None)[0]:
                self._collect(call, waiting, done)

    def close(self) -> None:
        for worker in (*self._idle, *(worker for worker, _ in self._busy.values())):
            self._ray.kill(worker)

    def _start_worker(self, deaths: int = 0) -> None:
        # An empty chunk loads the model, so that no picture is blamed for a death in that.
        self._submit(self._worker_class.remote(self._job), Chunk(0, 0, deaths), [])

    def _submit(self, worker: Any, chunk: Chunk, sources: list[Source]) -> None:
        criterion = self._checks.criterion if self._checks else None
        self._busy[worker.answers.remote(sources, criterion)] = worker, chunk

    def _collect(self, call: Any, waiting: list[Chunk], done: dict[int, list[Answer]]) -> None:
        worker, chunk = self._busy.pop(call)
        pictures, deaths, errors = chunk.stop - chunk.start, chunk.deaths + 1, self._ray.exceptions
        try:
            answers, counts = pickle.loads(self._ray.get(call))
            if answers:
                done[chunk.start] = answers
            if self._checks:
                self._checks.add(*counts)
            self._idle.append(worker)
        except (errors.RayActorError, errors.OutOfMemoryError) as error:
            self._ray.kill(worker)
            if not pictures and deaths == MAX_DEATHS:
                raise UsageError(
                    f"{self._job.weights}: Ray workers died while they loaded it. Check that "
                    "every node has this version of vitcli, and memory for the model."
                ) from error
            self._start_worker(0 if pictures else deaths)
            if pictures > 1:
                for piece in chunk.cut(math.ceil(pictures / PIECES)):
                    heapq.heappush(waiting, piece)
            elif pictures and deaths < MAX_DEATHS:
                heapq.heappush(waiting, chunk._replace(deaths=deaths))
            elif pictures:
                done[chunk.start] = [(Identity(), DEADLY)]


@dataclass(frozen=True)
class RayRunner:
    """Pass it as `Classifier(..., runner=RayRunner(address))`. Rows come back in input order."""

    address: str = "local"

    def __call__(
        self, model: LoadedModel, sources: Iterable[Source], checks: Checks | None = None
    ) -> Iterator[Row]:
        work = [source for source in sources if source is not PAUSE]
        if not work:
            return
        with connected(self.address) as ray:
            options, count, resources = plan_workers(ray.nodes(), model.options)
            job = Job.of(model, options)
            with closing(Pool(ray, job, min(count, len(work)), resources, checks)) as pool:
                yield from pool.rows(work)


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Ray, connected. A connection that the caller already has is used and left open."""
    os.environ.update(RAY_SETTINGS | (LOOPBACK_ONLY if address == "local" else {}))
    try:
        import ray
    except ImportError as error:
        raise UsageError("--ray needs Ray. Install vitcli with its `ray` extra.") from error
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            with without_cloud_probe(), _without_notices():
                ray.init(
                    address, include_dashboard=False, log_to_driver=False, logging_level="error"
                )
        yield ray
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        # Ray wraps a worker's error, with its traceback as the message.
        if isinstance(own := getattr(error, "cause", error), VitcliError):
            raise own from own.__cause__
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


def _without_notices() -> Any:
    """Whatever its settings, Ray reports a worker's death on stdout, among the records."""
    return mock.patch("ray._private.worker.listen_error_messages")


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
        threads = min(options.threads or cores, cores)
        # Ray also calls Apple's and Intel's cards "GPU", so `auto` is settled on each worker.
        device = options.device.partition(":")[0]
    else:
        threads = options.threads or min([CORES_PER_WORKER, *(int(m["CPU"]) for m in machines)])
        count = 0 if uses_gpus else sum(int(machine["CPU"] // threads) for machine in machines)
        device = "cpu" if options.device == "auto" else options.device
    if not count:
        lacking = "a GPU" if uses_gpus else f"{threads} cores"
        raise UsageError(f"No node of the Ray cluster has {lacking}. Change --device or --threads.")
    options = replace(options, device=device, threads=threads, low_latency=False)
    return options, count, {"num_cpus": threads, "num_gpus": int(uses_gpus)}
