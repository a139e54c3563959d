"""What a record holds, whatever its format."""

from dataclasses import dataclass
from typing import Any

from vitcli.results import Result

TOP_FIELDS = ("index", "label", "logit", "score")


@dataclass(frozen=True)
class Layout:
    vector: str
    """`logits` or `embedding`, or nothing for what a search gives."""
    length: int
    dtype: str = "float32"
    top_k: int | None = None
    extras: tuple[str, ...] = ()
    """Further fields of `Result`: `unknown`, `label`, `match`, `keywords`, `destination`."""

    def record(self, result: Result) -> dict[str, Any]:
        if result.error is not None:
            return {"path": result.path, "error": result.error}
        record: dict[str, Any] = {"path": result.path}
        if self.top_k:
            record["top"] = [vars(prediction) for prediction in result.top(self.top_k)]
        elif self.vector:
            # As float64, so that readers of either width get the very same number back.
            record[self.vector] = getattr(result, self.vector).tolist()
        return record | {extra: getattr(result, extra) for extra in self.extras}

    def fields(self) -> list[str]:
        return ["path", *filter(None, ["top" if self.top_k else self.vector]), *self.extras]

    def columns(self) -> list[str]:
        if self.top_k:
            ranks = range(1, min(self.top_k, self.length) + 1)
            values = [f"{field}_{rank}" for rank in ranks for field in TOP_FIELDS]
        else:
            values = [f"{self.vector.removesuffix('s')}_{index}" for index in range(self.length)]
        return ["path", *values, *self.extras, *["error"] * bool(self.vector)]


FOUND = Layout("", 0, extras=("score",))
