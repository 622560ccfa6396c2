"""Parquet tables."""

from pathlib import Path
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.core.retries import is_storage_failure
from fedtrain.data import limits
from fedtrain.data.failures import damaged
from fedtrain.data.readers.tables import TableHints, check_width, typed_records
from fedtrain.data.records import Records


def read(path: Path, hints: TableHints) -> Records:
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream)
            check_width(str(path), len(file.schema_arrow.names))
            size = 8 * file.metadata.num_rows * file.metadata.num_columns
            if size > limits.MAX_MEMORY_BYTES:
                raise UsageError(
                    f"{path} would take {limits.in_units(size)}; the limit for a table is "
                    f"{limits.in_units(limits.MAX_MEMORY_BYTES)}. Use SQLite or HDF5."
                )
            table = file.read()
        except (pyarrow.ArrowException, OSError) as error:
            if is_storage_failure(error):
                raise
            raise damaged(path, str(error).splitlines()[0]) from error
    columns = zip(table.column_names, map(_values, table.columns), strict=True)
    return typed_records(str(path), columns, hints)


def _values(column: Any) -> Any:
    from pyarrow import types

    is_exact = types.is_floating(column.type) or (
        types.is_integer(column.type) and not column.null_count
    )
    return column.to_numpy() if is_exact else column.to_pylist()
