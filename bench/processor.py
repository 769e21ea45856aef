"""Names the kind of processor, under which results are kept, and lists its vector instructions."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from bench.instructions import AMX, AVX, AVX512, BF16, VNNI

SETS_BY_FLAG = {
    "avx2": AVX,
    "avx512f": AVX512,
    "avx512_bf16": BF16,
    "avx512_vnni": VNNI,
    "avx_vnni": VNNI,
    "amx_bf16": AMX,
}


@dataclass(frozen=True)
class Processor:
    name: str
    instruction_sets: frozenset[str]


def from_cpuinfo(text: str) -> Processor:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    flags = fields.get("flags", "").split()
    sets = frozenset(SETS_BY_FLAG[flag] for flag in flags if flag in SETS_BY_FLAG)
    family = fields.get("cpu family")
    # A virtual machine often calls every generation "AMD EPYC" or "Intel Xeon Processor".
    if fields.get("vendor_id") == "AuthenticAMD" and family in ("25", "26"):
        generation = 5 if family == "26" else 4 if AVX512 in sets else 3
        return Processor(f"AMD Zen {generation}", sets)
    name = " ".join(re.sub(r"\((R|TM)\)", "", fields.get("model name", platform.machine())).split())
    if family:
        name += f" (family {family}, model {fields['model']})"
    elif "CPU part" in fields:
        name += f" (implementer {fields['CPU implementer']}, part {fields['CPU part']})"
    return Processor(name, sets)


def current() -> Processor:
    return from_cpuinfo(Path("/proc/cpuinfo").read_text())
