"""Cuts the slice in data/fashion-mnist from the full set: the first rows of each file.

Usage: slice_fashion_mnist.py FULL_SET_FOLDER SLICE_FOLDER
"""

import gzip
import math
import struct
import sys
from pathlib import Path

ROWS = {"train": 1800, "t10k": 500}


def first_rows(idx: bytes, rows: int) -> bytes:
    """An IDX file of bytes is a magic number ending in the rank, the extents, and the values."""
    magic, rank = idx[:4], idx[3]
    _, *row_shape = struct.unpack_from(f">{rank}I", idx, len(magic))
    header = magic + struct.pack(f">{rank}I", rows, *row_shape)
    return header + idx[len(header) : len(header) + rows * math.prod(row_shape)]


def main(source: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for split, rows in ROWS.items():
        for name in (f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz"):
            sliced = first_rows(gzip.decompress((source / name).read_bytes()), rows)
            # Without a time stamp, every run writes the same bytes.
            (destination / name).write_bytes(gzip.compress(sliced, mtime=0))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
