"""The pipeline for an optimised model: pictures whose first answer is in doubt go round again."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from vitcli.engines.checks import Checks
from vitcli.engines.engine import Engine, Outputs
from vitcli.engines.monitor import Monitor, Verdict
from vitcli.engines.pipeline import NOT_FINITE, Row, answer_batch, map_batches
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import PAUSE, Source, identified
from vitcli.storage.outputs import is_stream

# A follow-up counts from a fixed number of pictures later, not from when it happens to end. So
# the records do not depend on timing, and a long run can still keep many cores busy.
LONGEST_LAG, LAG_SHARE = 2048, 1 / 32
PAUSED: Row = PAUSE, ""


@dataclass
class _Case:
    source: Source
    answer: Outputs | str
    stage: int
    loss: float = 0.0
    verdict: Verdict | None = None
    answers: dict[int, Outputs] = field(default_factory=dict)
    follow_up: Future[None] | None = None

    @property
    def is_settled(self) -> bool:
        return self.verdict is None or (self.follow_up is not None and self.follow_up.done())


class CheckedRun:
    def __init__(self, loader: Loader, engine: Engine, checks: Checks) -> None:
        self.loader, self.engine, self.checks = loader, engine, checks
        self.monitor = Monitor(engine.spec.stages, checks.criterion)
        # Hears of every follow-up before a picture, so a change of pictures costs no whole lag.
        self._hindsight = Monitor(engine.spec.stages, checks.criterion)
        self._pool = ThreadPoolExecutor(engine.workers, thread_name_prefix="vitcli")
        self._unwritten: deque[_Case] = deque()
        self._unlearnt: deque[tuple[int, _Case]] = deque()
        self._unsent: list[_Case] = []

    def rows(self, sources: Iterable[Source]) -> Iterator[Row]:
        engine, first, seen, sent_at = self.engine, self.monitor.first_stage, 0, 0
        run = partial(answer_batch, self.loader, partial(engine.run_stage, stage=first), keep=True)
        rows = map_batches(run, map(_kept, sources), engine.batch_size, engine.workers, [PAUSED])
        try:
            for source, answer in rows:
                if source is not PAUSE:
                    seen += 1
                    lag = min(LONGEST_LAG, int(max(1, math.log2(seen)) + seen * LAG_SHARE))
                    self._learn(until=seen - lag)
                    self._judge(_Case(source, answer, first), seen, lag)
                    # Follow-ups wait for company, but not for long.
                    if seen - sent_at >= min(lag // 2, 8 * engine.batch_size):
                        sent_at = seen
                        self._send()
                yield from self._settled(wait=source is PAUSE)
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _judge(self, case: _Case, number: int, lag: int) -> None:
        self._unwritten.append(case)
        if isinstance(case.answer, Outputs):
            case.answers[case.stage] = case.answer
        elif case.answer != NOT_FINITE:
            return
        judged = self.monitor.judge(case.answers.get(case.stage), lag)
        if isinstance(judged, Verdict):
            case.verdict = judged
            self._unsent.append(case)
            self._unlearnt.append((number, case))
        else:
            case.loss = judged

    def _learn(self, until: int) -> None:
        while self._unlearnt and self._unlearnt[0][0] <= until:
            _, case = self._unlearnt.popleft()
            self._wait_for(case)
            assert case.verdict
            self.monitor.learn(case.verdict, case.answers, case.loss)

    def _settled(self, wait: bool) -> Iterator[Row]:
        while self._unwritten and (wait or self._unwritten[0].is_settled):
            case = self._unwritten[0]
            if not case.verdict and isinstance(case.answer, Outputs):
                case.verdict = self._hindsight.reconsider(case.answer, case.loss)
                if case.verdict:
                    case.follow_up = self._pool.submit(self._follow_up, [case])
                    continue
            self._wait_for(self._unwritten.popleft())
            if case.verdict:
                self._hindsight.learn(case.verdict, case.answers, case.loss)
            if isinstance(case.answer, Outputs):
                self.checks.answered[case.stage] += 1
                self.checks.expected_loss += case.loss
                self.checks.spot_checks += bool(case.verdict and case.verdict.is_spot_check)
            yield case.source.emptied(), case.answer

    def _wait_for(self, case: _Case) -> None:
        if case.verdict and not case.follow_up:
            self._send()
        if case.follow_up:
            case.follow_up.result()

    def _send(self) -> None:
        size = self.engine.rows_of(self.monitor.first_stage + 1)
        for at in range(0, len(self._unsent), size):
            future = self._pool.submit(self._follow_up, cases := self._unsent[at : at + size])
            for case in cases:
                case.follow_up = future
        self._unsent = []

    def _follow_up(self, cases: list[_Case]) -> None:
        exact = len(self.monitor.stages)
        for stage in range(self.monitor.first_stage + 1, exact + 1):
            loader, sources = self.loader, [case.source for case in cases]
            if stage == exact:
                loader = replace(loader, fast_decode=False)
                sources = [replace(source, pixels=None) for source in sources]
            run = partial(self.engine.run_stage, stage=stage)
            rows, in_doubt = answer_batch(loader, run, sources), []
            for case, (source, answer) in zip(cases, rows, strict=True):
                assert case.verdict
                case.answer, case.stage, loss = answer, stage, None
                if isinstance(answer, Outputs):
                    case.answers[stage], loss = answer, case.verdict.accepts(stage, answer)
                if loss is None and stage < exact:
                    in_doubt.append(case)
                else:
                    case.source, case.loss = source.emptied(), loss or 0.0
            cases = in_doubt


def _kept(source: Source) -> Source:
    """A pipe can be read only once."""
    return identified(source) if not source.held_bytes and is_stream(source.path) else source
