"""Loading a large CSV file into f32 features and class numbers."""

import io
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import files
from bench.abi import pulsatrix
from bench.arrays import Floats, normal
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating

FILE_BYTES = 10**9
COLUMNS = 30
BLOCK_ROWS = 20_000
LABELS = ("benign", "malignant", "unclear")
# Of the result, every so many rows are compared, so that doing so adds no memory.
ROW_STEP = 101
# Six digits as a spreadsheet saves them, and all seventeen as pandas does.
FORMATS = {"six digits": "%.6g", "all digits": "%.17g"}


def csv_file(case: Case) -> Path:
    return files.generated(f"{case.name.replace(' ', '-')}.csv", partial(write_rows, case))


def write_rows(case: Case, path: Path) -> None:
    """Repeats one block of rows."""
    values = normal(BLOCK_ROWS, COLUMNS, seed=1) * np.logspace(-1, 3, COLUMNS)
    text = io.StringIO()
    np.savetxt(text, values, FORMATS[case.name], delimiter=",")
    lines = enumerate(text.getvalue().splitlines())
    block = "".join(f"{line},{LABELS[row % len(LABELS)]}\n" for row, line in lines).encode()
    with path.open("wb") as file:
        file.write("".join(f"x{column}," for column in range(COLUMNS)).encode() + b"label\n")
        while file.tell() < FILE_BYTES:
            file.write(block)


def write_files() -> None:
    for name in FORMATS:
        csv_file(Case(name))


@cache
def tensors(settings: Settings) -> list[Any]:
    """The same for all cases, so that each load frees the one before."""
    return [pulsatrix(settings).ffi.new("px_tensor *") for _ in range(3)]


def ours(settings: Settings, case: Case) -> Trial:
    px, path = pulsatrix(settings), bytes(csv_file(case))
    lib, target = px.lib, px.ffi.new("char[]", b"label")
    features, classes, part = tensors(settings)

    def load() -> None:
        for tensor in (features, classes):
            px.check(lib.px_buffer_free(tensor.buffer))
        options = px.options("px_table_options", target=target)
        px.check(lib.px_table_load(px.device, path, options, features, classes, px.null))

    def result() -> Floats:
        load()
        table = np.empty((-(-features.shape[0] // ROW_STEP), COLUMNS + 1), np.float32)
        for tensor, out in ((features, table[:, :COLUMNS]), (classes, table[:, COLUMNS])):
            part[0] = tensor[0]
            part.flags, part.shape[0] = lib.PX_TENSOR_STRIDED, len(table)
            part.strides[0] *= ROW_STEP
            px.check(lib.px_copy(part, px.wrap(out)))
        return table

    def outcome() -> dict[str, float]:
        return {"tensors' MB": 4e-6 * features.shape[0] * (COLUMNS + 1)}

    return Trial(repeating(load), result, outcome)


def pandas(_settings: Settings, case: Case) -> Trial:
    import pandas as pd

    path = csv_file(case)
    frames: list[pd.DataFrame] = []
    dtypes = {f"x{column}": "float32" for column in range(COLUMNS)} | {"label": "category"}

    def load() -> None:
        frames.clear()
        frames.append(pd.read_csv(path, dtype=dtypes))

    def result() -> Floats:
        load()
        part = frames[0].iloc[::ROW_STEP]
        return np.asarray(part.assign(label=part["label"].cat.codes), np.float32)

    def outcome() -> dict[str, float]:
        return {"tensors' MB": 4e-6 * frames[0].size}

    return Trial(repeating(load), result, outcome)


def polars(_settings: Settings, case: Case) -> Trial:
    import polars as pl

    path = csv_file(case)
    frames: list[pl.DataFrame] = []
    schema = {f"x{column}": pl.Float32 for column in range(COLUMNS)} | {"label": pl.Enum(LABELS)}

    def load() -> None:
        frames.clear()
        frames.append(pl.read_csv(path, schema=schema))

    def result() -> Floats:
        load()
        part = frames[0].gather_every(ROW_STEP).with_columns(pl.col("label").to_physical())
        return np.asarray(part.to_numpy(), np.float32)

    def outcome() -> dict[str, float]:
        return {"tensors' MB": 4e-6 * frames[0].height * frames[0].width}

    return Trial(repeating(load), result, outcome)


WORKLOAD = Workload(
    name="table",
    description=(
        f"Loading a CSV file of 1 GB with {COLUMNS} numbers and a label in each row, once with six "
        "digits and once with seventeen. The peers are given the dtypes"
    ),
    cases=tuple(Case(name) for name in FORMATS),
    ours=ours,
    peers=(Contender("polars", polars, ("polars",)), Contender("pandas", pandas, ("pandas",))),
    must=1,
    goal=3,
    must_in_each_case=1,
    tolerance=1e-7,
    outcome_tolerance=1e-9,
    repeats=1,
    write_files=write_files,
    is_vectorized=False,
)
