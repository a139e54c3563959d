"""The usual size of one stage's errors, as a run measures it."""

from dataclasses import dataclass, field

MEMORY, FEWEST_SAMPLES = 200, 2
# In usual sizes. Single errors may be huge on any pictures, so only several prove a change.
CHANGED_SIZE, LARGEST_EVIDENCE, SUSPECT_SIZE = 2.0, 5.0, 12.0
TINY = 1e-12


@dataclass
class ErrorSize:
    """A long mean, which starts again when Page's cumulative sum shows that errors have grown."""

    mean: float = 0.0
    samples: float = 0.0
    is_stored: bool = False
    _surge: list[float] = field(default_factory=list)
    _excess: float = 0.0

    @classmethod
    def stored(cls, size: float) -> "ErrorSize":
        return cls(size, FEWEST_SAMPLES, is_stored=True)

    @property
    def is_known(self) -> bool:
        return self.samples >= FEWEST_SAMPLES

    @property
    def is_suspect(self) -> bool:
        """A huge error that the ones since have not yet shown to be a single one."""
        return max(self._surge, default=0.0) > SUSPECT_SIZE * self.mean

    def cautious(self, scatter: float) -> float:
        """Few samples tend to miss the large errors, the more so with no stored size to start from.

        And a size that is too small brings no re-runs that would correct it.
        """
        return self.mean * (
            1 + float(4 / self.samples**1.5 if self.is_stored else scatter / self.samples)
        )

    def add(self, error: float, weight: float, surprise: float) -> bool:
        """Whether the error proves a change of pictures."""
        self._excess += min(error / (self.mean + TINY), LARGEST_EVIDENCE) - CHANGED_SIZE
        self._surge.append(error)
        has_changed = self.is_known and self._excess > surprise
        if has_changed:
            count = len(self._surge)
            self.mean = (FEWEST_SAMPLES * self.mean + sum(self._surge)) / (FEWEST_SAMPLES + count)
            self.samples = FEWEST_SAMPLES + min(count, FEWEST_SAMPLES)
        if has_changed or self._excess <= 0 or not self.is_known:
            self._surge, self._excess = [], 0.0
        if not has_changed:
            self.samples = min(self.samples + weight, MEMORY)
            self.mean += (error - self.mean) * weight / self.samples
        return has_changed

    def forget(self) -> None:
        self.samples = min(self.samples, FEWEST_SAMPLES)
