"""CSV and TSV files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from pulsatrix._call import Call
from pulsatrix._convert import file_path, new_result, string
from pulsatrix._device import Device
from pulsatrix._tensor import Tensor, adopt
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import ArgumentError
from pulsatrix.types import FilePath, TableOptions


@dataclass(frozen=True, kw_only=True)
class Column:
    name: str
    classes: tuple[str, ...]
    """The labels that its numbers stand for; none in a column of numbers."""
    typical: float
    """The mean of its values or its most frequent class; NaN if it has neither."""
    filled: int
    """How many of its cells were missing and have been filled."""
    unknown: int
    """How many of its cells had a label that the schema lacks."""
    is_date: bool
    """Whether its numbers are dates, in days since 1970."""


class Table:
    """A file as tensors, and what their columns are."""

    features: Tensor
    """Of (rows, columns)."""
    targets: Tensor | None
    """Of (rows), in i32 if they are classes."""
    columns: tuple[Column, ...]
    target: Column | None
    schema: str
    """Pass it as `schema` to read another file to the same columns and classes."""
    dropped_rows: int
    encoding: str
    """The name of the encoding in which the file was read."""

    def __init__(
        self,
        path: FilePath,
        *,
        columns: Sequence[str] = (),
        ignored: Sequence[str] = (),
        class_columns: Sequence[str] = (),
        separator: str | None = None,
        decimal_mark: str | None = None,
        with_targets: bool = False,
        device: Device | None = None,
        **options: Unpack[TableOptions],
    ) -> None:
        """Reads a CSV or TSV file. The target of a `schema` is read only `with_targets`."""
        call = Call(device)
        settings = call.struct("px_table_options", options)
        settings.columns, settings.column_count = call.texts(columns)
        settings.ignored, settings.ignored_count = call.texts(ignored)
        settings.class_columns, settings.class_column_count = call.texts(class_columns)
        settings.separator = _character("separator", separator)
        settings.decimal_mark = _character("decimal_mark", decimal_mark)

        features, out = ffi.new("px_tensor *"), ffi.new("px_table **")
        targets = ffi.new("px_tensor *") if with_targets or settings.target else ffi.NULL
        check(lib.px_table_load(call.device.c, file_path(path), settings, features, targets, out))
        with ffi.gc(out[0], lib.px_table_free) as table:
            self.features = adopt(features, call.device)
            self.targets = adopt(targets, call.device) if targets else None
            summary = new_result("px_table_summary")
            check(lib.px_table_summarize(table, summary))
            self.columns = tuple(_column(table, index) for index in range(summary.column_count))
            self.target = _column(table, summary.column_count) if summary.has_target else None
            self.schema, self.dropped_rows = string(summary.schema), summary.dropped_rows
            self.encoding = string(summary.encoding)

    def __len__(self) -> int:
        return len(self.features)


def _character(name: str, value: str | None) -> int:
    if value is not None and len(value) != 1:
        raise ArgumentError(f"{name} is {value!r}, expected one character")
    return ord(value or "\0")


def _column(table: Any, index: int) -> Column:
    found, label, classes = new_result("px_column"), ffi.new("const char **"), []
    check(lib.px_table_column(table, index, found))
    for number in range(found.class_count):
        check(lib.px_table_class_name(table, index, number, label))
        classes.append(string(label[0]))
    return Column(
        name=string(found.name),
        classes=tuple(classes),
        typical=found.typical,
        filled=found.filled,
        unknown=found.unknown,
        is_date=bool(found.is_date),
    )
