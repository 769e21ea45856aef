"""Finds out which vector instructions a contender runs, by sampling its program counter.

A library's own report says what it was compiled with, not what it chose for this processor and
this work. Only x86-64 is decoded; elsewhere there are no samples.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from cffi import FFI

from bench.workload import COMPILED, BenchError

# The first two count only instructions on at least 256 bits. AVX-512 has such shorter forms too.
AVX, AVX512, BF16, VNNI, AMX = "AVX", "AVX-512", "BF16", "VNNI", "AMX"
# The C library's memcpy uses wide vectors in every process, so a few samples prove nothing.
LEAST_SHARE = 0.03

EVEX, THREE_BYTE_VEX, TWO_BYTE_VEX = 0x62, 0xC4, 0xC5
MAP_0F38, PREFIX_66, PREFIX_F3 = 2, 1, 2
SAMPLE_BYTES = 8

# For each instruction set, the share of the samples that fell on one of its instructions.
Shares = Mapping[str, float]


def sets_of(code: bytes) -> set[str]:
    """Returns the instruction sets of the instruction with which `code` begins."""
    if code[0] == TWO_BYTE_VEX:
        return {AVX} if code[1] & 4 else set()
    if code[0] == THREE_BYTE_VEX:
        opcode_map, opcode = code[1] & 31, code[3]
        sets = {AVX} if code[2] & 4 else set()
    elif code[0] == EVEX:
        opcode_map, opcode = code[1] & 7, code[4]
        sets = {AVX512} if code[3] & 0x60 else set()
    else:
        return set()
    if opcode_map == MAP_0F38:
        prefix = code[2] & 3
        if (prefix, opcode) == (PREFIX_F3, 0x52):  # vdpbf16ps
            sets.add(BF16)
        elif prefix == PREFIX_66 and 0x50 <= opcode <= 0x53:  # vpdpbusd and its kin
            sets.add(VNNI)
        elif code[0] == THREE_BYTE_VEX and opcode in (0x5C, 0x5E):  # Products of tiles
            sets.add(AMX)
    return sets


def in_use(shares: Shares) -> list[str]:
    return [name for name in (AVX, AVX512, BF16, VNNI, AMX) if shares.get(name, 0) >= LEAST_SHARE]


@functools.cache
def _sampler() -> tuple[FFI, Any]:
    ffi = FFI()
    ffi.cdef("int sampler_start(void); const uint64_t *sampler_stop(size_t *);")
    return ffi, ffi.dlopen(str(COMPILED / "libsampler.so"))


@contextmanager
def sampled() -> Iterator[Shares]:
    """Samples all threads of this process. The shares are filled in when the block ends."""
    (ffi, sampler), shares = _sampler(), dict[str, float]()
    if sampler.sampler_start():
        raise BenchError("the timer for sampling instructions did not start")
    try:
        yield shares
    finally:
        count = ffi.new("size_t *")
        data = bytes(ffi.buffer(sampler.sampler_stop(count), SAMPLE_BYTES * count[0]))
    samples = (data[start : start + SAMPLE_BYTES] for start in range(0, len(data), SAMPLE_BYTES))
    seen = Counter(name for sample in samples for name in sets_of(sample))
    shares |= {name: times / count[0] for name, times in seen.items()}
