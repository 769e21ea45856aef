"""JPEG files as cameras and editors write them."""

import struct

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix.errors import FormatError, UnsupportedError


@pytest.fixture
def jpeg(data):
    return (data / "orange.jpg").read_bytes()


@pytest.fixture
def decode(device, tmp_path):
    def decode(content):
        (tmp_path / "picture").write_bytes(content)
        return px.ops.picture_load(tmp_path / "picture", device=device).numpy()

    return decode


def segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def two_blocks():
    """A grey JPEG of 16 x 8, without its first marker: a dark block beside a lighter one."""
    one_code = bytes([1, *15 * [0]])
    return b"".join(
        [
            segment(0xDB, bytes([0, *64 * [16]])),
            segment(0xC0, struct.pack(">BHHBBBB", 8, 8, 16, 1, 1, 0x11, 0)),
            segment(0xC4, b"\x00" + one_code + b"\x06"),
            segment(0xC4, b"\x10" + one_code + b"\x00"),
            segment(0xDA, bytes([1, 1, 0, 0, 63, 0])),
            # Each block is the code 0, a difference in six bits, and the code 0 for its end.
            bytes([0b0_011111_0, 0b0_110000_0]),
            b"\xff\xd9",
        ]
    )


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("orientation", "turn"),
    [
        *((tag, lambda picture: picture) for tag in [0, 1, 9]),
        (2, np.fliplr),
        (3, lambda picture: np.rot90(picture, 2)),
        (4, np.flipud),
        (5, lambda picture: picture.swapaxes(0, 1)),
        (6, lambda picture: np.rot90(picture, -1)),
        (7, lambda picture: np.rot90(picture, 2).swapaxes(0, 1)),
        (8, np.rot90),
    ],
)
def test_a_picture_is_turned_upright(decode, order, orientation, turn):
    stored = decode(b"\xff\xd8" + two_blocks())
    assert stored.shape == (8, 16, 3) and stored[0, 0, 0] < stored[0, -1, 0]
    start = b"II" if order == "<" else b"MM"
    tiff = start + struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 0x0112, 3, 1, orientation, 0, 0)
    found = decode(b"\xff\xd8" + segment(0xE1, b"Exif\0\0" + tiff) + two_blocks())
    np.testing.assert_array_equal(found, turn(stored))


def test_a_damaged_orientation_is_none(decode, jpeg):
    damaged = jpeg[:2] + segment(0xE1, b"Exif\0\0II*\0\xff\xff") + jpeg[2:]
    np.testing.assert_array_equal(decode(damaged), decode(jpeg))


def test_stray_bytes_between_segments_do_no_harm(decode, jpeg):
    strayed = jpeg
    for marker in [b"\xff\xdb", b"\xff\xc4", b"\xff\xda"]:
        strayed = strayed.replace(marker, b"\0stray\xff\xff" + marker, 1)
    np.testing.assert_array_equal(decode(strayed + b"more"), decode(jpeg))
    with pytest.raises(FormatError, match="truncated"):
        decode(strayed[:-6])


@pytest.mark.parametrize(
    ("offset", "byte", "feature"),
    [(11, 0x31, "3 x 1"), (4, 12, "12 bits"), (1, 0xC9, "arithmetic"), (1, 0xC3, "lossless")],
)
def test_a_feature_that_the_decoder_lacks_is_named(decode, offset, byte, feature):
    content = bytearray(b"\xff\xd8" + two_blocks())
    content[content.index(b"\xff\xc0") + offset] = byte
    with pytest.raises(UnsupportedError, match=feature):
        decode(content)
