"""Prints what the kernels take on sm_90, and fails if a streaming kernel spends too much.

Usage: kernel_resources.py PROGRAMS [IMAGES]

PROGRAMS is the folder that streaming_programs.py filled. With IMAGES, a folder of the other
kernels' cubins, it also prints their registers and accesses, and times a first use.
"""

import json
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.real_compilers import NVRTC, Program

TOOLS = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "bin"
USAGE = re.compile(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;")
WIDE_ACCESS = re.compile(r"\b(?:LD|LDG|ST|STG)(?:\.\w+)*\.128\b")
# An H100 issues about ten instructions, counted by thread, in the time that it moves one byte.
MOST_INSTRUCTIONS_PER_BYTE = 12


def dump(option: str, image: Path) -> str:
    command = [str(TOOLS / "cuobjdump"), option, str(image)]
    paths = {"PATH": str(TOOLS)}
    return subprocess.run(command, check=True, capture_output=True, text=True, env=paths).stdout


def kernels(image: Path) -> Iterator[tuple[str, list[str], str]]:
    """Yields each kernel's name, its registers, stack and shared memory, and its code."""
    parts = re.split(r"Function : (\w+)", dump("--dump-sass", image))
    codes = dict(zip(parts[1::2], parts[2::2], strict=True))
    for kernel, *usage in sorted(USAGE.findall(dump("--dump-resource-usage", image))):
        yield kernel, usage, codes[kernel]


def widest(instructions: str, code: str) -> str:
    """In bytes. An access without a size moves a word."""
    found = re.findall(rf"\b(?:{instructions})((?:\.\w+)*) ", code)
    sizes = [re.search(r"\.[US]?(8|16|64|128)\b", suffixes) for suffixes in found]
    return str(max((int(size[1]) // 8 if size else 4 for size in sizes), default="-"))


def hot_loops(code: str) -> list[int]:
    """Returns the lengths of the innermost loops that move 16 bytes at a time.

    Each takes its packs through one pass. Branches that are seldom taken count too, but not the
    subroutines that they call, such as a division's for subnormal numbers.
    """
    listing = [(int(address, 16), text) for address, text in INSTRUCTION.findall(code)]
    loops: dict[int, list[str]] = {}
    for end, branch in listing:
        if target := re.search(r"\bBRA\b.* 0x([0-9a-f]+)$", branch):
            start = int(target[1], 16)
            body = [text for address, text in listing if start <= address <= end]
            # A jump back over the kernel's end comes from a block that was moved out of the way.
            if "EXIT" not in body and any(map(WIDE_ACCESS.search, body)):
                loops[start] = body
    size = listing[1][0] - listing[0][0]
    return [
        len(body)
        for start, body in loops.items()
        if not any(start < other < start + size * len(body) for other in loops)
    ]


def judge(folder: Path) -> tuple[list[str], bool]:
    """Returns a case's row, and whether it is within the limit."""
    case = json.loads((folder / "case.json").read_text())
    (program,) = (own for own in Program.all_in(folder) if own.is_specialized_for(case["kernel"]))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as image:
        Path(image.name).write_bytes(NVRTC.compile(program))
        found = {name: rest for name, *rest in kernels(Path(image.name))}
    (registers, stack, _), code = found[case["kernel"]]
    loops, pack = hot_loops(str(code)), case["packs"] * (program.definition("PX_PACK") or 1)
    per_byte = sum(loops) / (pack * case["bytes"])
    passes = bool(loops) and per_byte <= MOST_INSTRUCTIONS_PER_BYTE and stack == "0"
    figures = [str(len(loops)), f"{sum(loops) / pack:.0f}", f"{per_byte:.1f}"]
    name = f"{case['name']}, {case['dtype']}"
    return [name, registers, stack, *figures, "" if passes else "FAILED"], passes


def print_table(rows: Sequence[Sequence[str]]) -> None:
    for name, *figures in rows:
        print(f"{name:52}", *(f"{figure:>11}" for figure in figures))
    print()


def print_others(images: Sequence[Path]) -> None:
    rows = [["kernel", "registers", "stack", "shared", "local ops", "load", "store"]]
    for image in images:
        for kernel, usage, code in kernels(image):
            local = str(len(re.findall(r"\b(?:LDL|STL)\b", code)))
            accesses = [widest("LD|LDG|LDGSTS", code), widest("ST|STG", code)]
            rows.append([f"{image.stem}: {kernel}", *usage, local, *accesses])
    print_table(rows)


def print_first_use(programs: Sequence[Program]) -> None:
    for kind, is_specialized in (("specialized kernels", True), ("other programs", False)):
        own = [program for program in programs if program.is_specialized() == is_specialized]
        start = time.perf_counter()
        for program in own:
            NVRTC.compile(program)
        seconds = time.perf_counter() - start
        print(f"A first step of GPT-2 in bf16 compiles {len(own)} {kind} in {seconds:.1f} s.")


def main(programs: Path, images: Path | None = None) -> None:
    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(judge, sorted((programs / "cases").iterdir())))
    heads = ["streaming kernel", "registers", "stack", "hot loops", "per element", "per byte"]
    print_table([heads, *(row for row, _ in verdicts)])
    if images:
        print_others(sorted(images.glob("*.cubin")))
        print_first_use(Program.all_in(programs / "gpt2-step"))
    if not verdicts or not all(passes for _, passes in verdicts):
        sys.exit(
            "A streaming kernel has no loop with accesses of 16 bytes, uses the stack, or spends "
            f"more than {MOST_INSTRUCTIONS_PER_BYTE} instructions on a byte."
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
