"""Results as Parquet, in row groups of bounded size."""

import os
from typing import Any, BinaryIO

from vitcli.errors import UsageError
from vitcli.output.records import TOP_FIELDS, Layout
from vitcli.output.writer import Writer
from vitcli.results import Result

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise UsageError("Parquet needs pyarrow. Install vitcli with its `parquet` extra.") from error

VALUES_PER_GROUP = 1_000_000
MAX_ROWS_PER_GROUP = 4096


class ParquetWriter(Writer):
    def __init__(self, stream: BinaryIO, layout: Layout, is_continued: bool = False) -> None:
        super().__init__(stream, layout, is_continued)
        number = pa.type_for_alias(layout.dtype)
        best = dict(zip(TOP_FIELDS, (pa.int32(), pa.string(), number, pa.float64()), strict=True))
        kinds = {"top": pa.list_(pa.struct(best)), layout.vector: pa.list_(number)}
        kinds |= {"unknown": pa.bool_(), "path_bytes": pa.binary()}
        kinds |= {"match": pa.float64(), "score": pa.float64(), "keywords": pa.list_(pa.string())}
        names = *layout.fields(), "error", "path_bytes"
        self.schema = pa.schema([(name, kinds.get(name, pa.string())) for name in names])
        self.file = pq.ParquetWriter(stream, self.schema)
        self.rows: list[dict[str, Any]] = []
        self.group_size = min(MAX_ROWS_PER_GROUP, VALUES_PER_GROUP // max(layout.length, 1) + 1)

    def write(self, result: Result) -> None:
        # Parquet's strings are UTF-8, so a name that is not also goes in as bytes.
        record = {
            key: value.encode(errors="backslashreplace").decode()
            if isinstance(value, str)
            else value
            for key, value in self.layout.record(result).items()
        }
        if record["path"] != result.path:
            record["path_bytes"] = os.fsencode(result.path)
        self.rows.append(record)
        if len(self.rows) >= self.group_size:
            self._write_group()

    def close(self) -> None:
        self._write_group()
        self.file.close()
        super().close()

    def _write_group(self) -> None:
        rows, self.rows = self.rows, []
        if rows:
            self.file.write_table(pa.Table.from_pylist(rows, self.schema))
