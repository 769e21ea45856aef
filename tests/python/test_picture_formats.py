"""WebP and BMP. tests/models has PNG and JPEG."""

import struct

import numpy as np
import pytest

from pulsatrix import errors, ops

ROWS, COLUMNS = np.mgrid[:12, :20]
RAMP = np.stack([12 * COLUMNS, 20 * ROWS, 255 - 6 * (COLUMNS + ROWS)], -1).astype(np.uint8)


def bitmap(pixels, *, is_top_down=False):
    height, width, _ = pixels.shape
    rows = pixels[:: 1 if is_top_down else -1, :, ::-1]
    body = b"".join(row.tobytes() + bytes(-3 * width % 4) for row in rows)
    size = width, -height if is_top_down else height
    return struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(body), 54, 40, *size, 1, 24) + body


def load(folder, content):
    (folder / "picture").write_bytes(content)
    return ops.picture_load(folder / "picture").numpy().astype(int)


@pytest.mark.parametrize("is_top_down", [False, True])
def test_bmp(tmp_path, is_top_down):
    pixels = RAMP[:, :19]
    assert np.array_equal(load(tmp_path, bitmap(pixels, is_top_down=is_top_down)), pixels)


def test_webp(tmp_path, data):
    assert np.array_equal(load(tmp_path, (data / "ramp-lossless.webp").read_bytes()), RAMP)
    assert np.abs(load(tmp_path, (data / "ramp-lossy.webp").read_bytes()) - RAMP).mean() < 4


def test_a_truncated_picture_is_refused(tmp_path, data):
    for content in [bitmap(RAMP), *(path.read_bytes() for path in data.glob("*.webp"))]:
        for length in range(len(content) - 1):
            with pytest.raises(errors.FormatError):
                load(tmp_path, content[:length])
