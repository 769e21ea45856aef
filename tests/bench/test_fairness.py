"""The benchmark's checks on its peers, and what it publishes. Nothing here depends on a speed."""

import json
import platform
import shutil
import subprocess
import time
from dataclasses import replace

import pytest
from cffi import FFI

from bench import checks, instructions, processor, publish, report, results
from bench.compare import verdict
from bench.instructions import AMX, AVX, AVX512, BF16, VNNI
from bench.limits import Limits
from bench.measure import Measurement, Timings
from bench.results import Run
from bench.runner import Memory
from bench.workload import ROOT, BenchError, Case
from bench.workloads import WORKLOADS

ZEN3, ZEN4 = {AVX}, {AVX, AVX512, BF16, VNNI}
# A case of 1e9 operations then takes at least 1 s in f32.
LIMITS = Limits({"f32": 1e9, "bf16": 2e9, "int8": 4e9, "int4": 8e9}, 1e9)
WIDE = {AVX512: 0.8}

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 is decoded")


def measured(peers, name="resnet50", arithmetic="f32", **changes):
    """We take 2 s. Each peer has its seconds, and its shares of the instruction sets."""
    case = Case("case", flops=1e9, arithmetic=arithmetic)
    workload = replace(WORKLOADS[name], cases=(case,), **{"slow_peer_reason": ""} | changes)
    everyone = {"Pulsatrix": (2, WIDE)} | peers
    timings = Timings(
        case,
        seconds={name: [seconds] * 5 for name, (seconds, _) in everyone.items()},
        outcomes={name: {} for name in everyone},
        instructions={name: shares for name, (_, shares) in everyone.items()},
        differences=dict.fromkeys(everyone, 0),
    )
    memory = dict.fromkeys(everyone, Memory(10**8, 10**7))
    return Measurement(workload, ["Pulsatrix"], list(peers), [timings], memory)


def judged(peers, offered=ZEN4, **options):
    return checks.judge(measured(peers, **options), LIMITS, offered)


def run_on(name, *rows):
    return Run(name, 2, "2026-01-01", 7, str(LIMITS), 1e-3, {"torch": "2"}, list(rows))


@on_x86
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("addps %xmm1, %xmm0", set()),
        ("vaddss %xmm1, %xmm1, %xmm0", set()),
        ("vfmadd231ps %xmm1, %xmm1, %xmm20", set()),
        ("vaddps %ymm1, %ymm1, %ymm0", {AVX}),
        ("vfmadd231ps (%rax), %ymm1, %ymm0", {AVX}),
        ("vmovups (%rax), %ymm20", {AVX512}),
        ("vfmadd231ps (%rax){1to16}, %zmm1, %zmm0", {AVX512}),
        ("vdpbf16ps %zmm1, %zmm1, %zmm0", {AVX512, BF16}),
        ("vpdpbusd %zmm1, %zmm1, %zmm0", {AVX512, VNNI}),
        ("vpdpwssd %zmm1, %zmm1, %zmm0", {AVX512, VNNI}),
        ("{vex} vpdpbusd %ymm1, %ymm1, %ymm0", {AVX, VNNI}),
        ("tdpbf16ps %tmm2, %tmm1, %tmm0", {AMX}),
    ],
)
def test_instructions_are_decoded_as_the_assembler_encodes_them(tmp_path, line, expected):
    subprocess.run(["as", "-o", tmp_path / "code.o"], input=f"{line}\n", text=True, check=True)
    copy = ["objcopy", "-O", "binary", "-j", ".text", tmp_path / "code.o", tmp_path / "code"]
    subprocess.run(copy, check=True)
    assert instructions.sets_of((tmp_path / "code").read_bytes().ljust(8, b"\x90")) == expected


@on_x86
@pytest.mark.parametrize(("flags", "expected"), [([], []), (["-mavx2"], [AVX])])
def test_the_sampler_tells_a_vectorized_build_from_a_plain_one(tmp_path, flags, expected):
    if AVX not in processor.current().instruction_sets:
        pytest.skip("the processor has no AVX2")
    source = """float x[1024];
        void work(void) {
            for (int pass = 0; pass < 10000; pass++) {
                for (int i = 0; i < 1024; i++) x[i] = x[i] * x[i] * 0.5F + 0.25F;
                __asm__ volatile("" ::: "memory");
            }
        }"""
    build = ["cc", "-O3", "-shared", "-fPIC", *flags, "-xc", "-", "-o", tmp_path / "work.so"]
    subprocess.run(build, input=source, text=True, check=True)
    ffi = FFI()
    ffi.cdef("void work(void);")
    library, start = ffi.dlopen(str(tmp_path / "work.so")), time.process_time()
    with instructions.sampled() as shares:
        while time.process_time() < start + 0.4:
            library.work()
    assert instructions.in_use(shares) == expected


@pytest.mark.parametrize(
    ("family", "flags", "name"),
    [
        (25, "avx2", "AMD Zen 3"),
        (25, "avx2 avx512f", "AMD Zen 4"),
        (26, "avx2 avx512f", "AMD Zen 5"),
        (23, "avx2", "AMD EPYC (family 23, model 1)"),
    ],
)
def test_processors_of_one_brand_are_told_apart(family, flags, name):
    lines = ["vendor_id\t: AuthenticAMD", f"cpu family\t: {family}", "model\t\t: 1"]
    text = "\n".join([*lines, "model name\t: AMD EPYC", f"flags\t\t: fpu {flags}"])
    assert processor.from_cpuinfo(text).name == name


def test_the_ratio_is_to_the_fastest_peer():
    row = judged({"slow": (2.5, WIDE), "fast": (1.25, WIDE)})
    assert (row.fastest.name, row.fastest.ratio.median, row.objection) == ("fast", 0.625, "")
    assert (row.ours.share_of_limit, row.fastest.share_of_limit) == pytest.approx((0.5, 0.8))


@pytest.mark.parametrize(
    ("shares", "offered", "arithmetic", "missing"),
    [
        ({}, ZEN3, "f32", "AVX"),
        ({AVX: 0.9}, ZEN4, "f32", "AVX-512"),
        # As much as the C library's memcpy gives to a plain build.
        ({AVX512: 0.01}, ZEN4, "f32", "AVX-512"),
        (WIDE, ZEN4, "bf16", "BF16"),
    ],
)
def test_one_handicapped_peer_withholds_the_row(tmp_path, shares, offered, arithmetic, missing):
    able = dict.fromkeys(offered, 0.5)
    row = judged({"able": (1, able), "plain": (9, shares)}, offered, arithmetic=arithmetic)
    assert f"plain did not use {missing}," in row.objection
    report.write_ratios([row], "cpu", tmp_path / "bench.json")
    assert json.loads((tmp_path / "bench.json").read_text()) == []
    section = publish.figures([run_on("Some", row)])
    assert row.objection in section and "0.50" not in section


def test_a_library_passes_if_one_way_of_running_it_does():
    row = judged({"PyTorch, eager": (1.5, {AVX: 0.9}), "PyTorch, oneDNN": (2, WIDE)})
    assert (row.objection, row.fastest.name) == ("", "PyTorch, eager")


def test_a_peer_far_below_the_limit_needs_a_reason():
    assert "only 25% of the limit" in judged({"peer": (4, WIDE)}).objection
    row = judged({"peer": (4, WIDE)}, slow_peer_reason="It waits for memory.")
    assert (row.objection, row.has_slow_peer) == ("", True)


@pytest.mark.parametrize("arithmetic", ["int8", "int4"])
def test_no_reason_excuses_integer_products_far_below_the_limit_of_floats(arithmetic):
    options = {"arithmetic": arithmetic, "slow_peer_reason": "It rescales its sums."}
    assert judged({"peer": (4, WIDE)}, **options).objection == ""
    assert "10% of the limit for f32" in judged({"peer": (10, WIDE)}, **options).objection


def test_arithmetic_in_floats_adds_to_that_in_integers():
    assert LIMITS.least_seconds(Case("case", 8e9, arithmetic="int4", float_flops=2e9)) == 3


def test_the_bandwidth_is_the_best_that_was_recorded():
    run = replace(run_on("Some"), limits=str(replace(LIMITS, bytes_per_second=48e9)))
    assert Limits.of(run_on("Some")) == LIMITS == LIMITS.with_best_bandwidth([])
    assert LIMITS.with_best_bandwidth([run, run_on("Some")]) == Limits.of(run)


def test_memory_is_published_with_and_without_imports_and_held_to_the_peers(capsys):
    measurement = measured({"peer": (1, WIDE)})
    memory = measurement.memory | {"peer": Memory(9 * 10**7, 2 * 10**7)}
    row = checks.judge(replace(measurement, memory=memory), LIMITS, ZEN4)
    assert "| 100 / 90 | 10 / 20 |" in publish.figures([run_on("Some", row)])
    for own, expected in [(row, "missed"), (checks.judge(measurement, LIMITS, ZEN4), "met")]:
        report.print_summary([own], [measurement])
        assert capsys.readouterr().out.splitlines()[1].split()[-7] == expected


def test_a_reason_given_later_releases_only_the_slow_peers_row():
    explained = replace(WORKLOADS["resnet50"], slow_peer_reason="It waits for memory.")
    slow, handicapped = judged({"peer": (4, WIDE)}), judged({"peer": (4, {})})
    assert checks.reconsider(slow, replace(explained, slow_peer_reason="")) == slow
    assert checks.reconsider(slow, explained).objection == ""
    assert "did not use" in checks.reconsider(handicapped, explained).objection


def test_with_amx_a_peer_in_bf16_is_judged_by_the_limit_for_f32():
    def objection(seconds, offered):
        return judged({"peer": (seconds, {AMX: 0.5})}, offered, arithmetic="bf16").objection

    assert "only 25% of the limit" in objection(2, ZEN4)
    assert objection(2, ZEN4 | {AMX}) == ""
    assert "only 25% of the limit" in objection(4, ZEN4 | {AMX})


def test_rows_that_need_bf16_instructions_are_skipped_without_them():
    assert "no bf16 instructions" in checks.reason_to_skip(WORKLOADS["gemm-bf16"], ZEN3)
    assert not checks.reason_to_skip(WORKLOADS["gemm-bf16"], ZEN4)
    assert not checks.reason_to_skip(WORKLOADS["llm-decode-bf16"], ZEN3)


def test_a_run_replaces_only_its_own_processors_rows(tmp_path):
    def row(name, seconds):
        return judged({"peer": (seconds, WIDE)}, name=name)

    folder = tmp_path / "results"
    results.record(run_on("AMD Zen 5", row("resnet50", 1), row("mlp", 2.8)), folder)
    results.record(run_on("AMD Zen 3", row("resnet50", 2.5)), folder)
    results.record(run_on("AMD Zen 5", row("resnet50", 1.5)), folder)

    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/performance.md"):
        shutil.copy(ROOT / page, tmp_path / page)
    readme, manual, chart = publish.pages(tmp_path, results.recorded(folder)).values()
    assert "| Work | AMD Zen 3, 2 threads | AMD Zen 5, 2 threads |" in readme
    assert "| ResNet-50, one image; f32 | 1.25 of peer | 0.75 of peer (slower) |" in readme
    assert "| Not measured | 1.40 of peer |" in readme
    assert "0.75 (0.75 to 0.75)" in manual and "0.50 (0.50 to 0.50)" not in manual
    assert all(f">{ratio}, peer<" in chart for ratio in ("1.25", "0.75", "1.40"))


def test_a_run_without_all_peers_is_not_recorded(tmp_path):
    run = replace(run_on("Some", judged({"peer": (1, WIDE)})), objection="it left out peers")
    results.write([run], tmp_path / "details.json")
    with pytest.raises(BenchError, match="it left out peers"):
        publish.record(tmp_path / "details.json", tmp_path / "results")
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("wins", "losses", "expected"),
    [
        (8, 1, "faster"),
        (7, 2, "no clear change"),
        (0, 6, "slower"),
        (5, 0, "no clear change"),
    ],
)
def test_two_builds_differ_only_if_the_sign_test_says_so(wins, losses, expected):
    assert verdict([1.1] * wins + [0.9] * losses) == expected
