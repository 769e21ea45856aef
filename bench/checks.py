"""Decides whether a measurement was fair to the peers, and so whether it may be published."""

from collections.abc import Set as AbstractSet
from dataclasses import replace
from statistics import geometric_mean

from bench import instructions, ratios
from bench.instructions import AMX, AVX, AVX512, BF16
from bench.limits import Limits
from bench.measure import Measurement
from bench.results import Entry, Row
from bench.workload import INTEGER_ARITHMETIC, Workload, library_of

SLOW_SHARE = 1 / 3
# No kernel for quantized weights comes near the integer limit, so all those workloads state a
# reason. It does not excuse a peer that stays below this share of the limit in f32.
LEAST_SHARE_OF_FLOATS = 1 / 5
UNEXPLAINED = "Withheld, because the workload does not say why the fastest peer reached only"


def reason_to_skip(workload: Workload, offered: AbstractSet[str]) -> str:
    if workload.needs_bf16_instructions and not offered & {BF16, AMX}:
        return "Skipped, because the processor has no bf16 instructions."
    return ""


def lacking_instructions(measurement: Measurement, offered: AbstractSet[str]) -> str:
    """Names a peer that never ran the processor's best vector instructions, or its bf16 ones.

    One way of running a library may fall short, as PyTorch does through MKL on AMD's processors,
    if another way does not. But one such library spoils the whole row, even if it was not the
    fastest peer: a better build of it might have been.
    """
    workload = measurement.workload
    if not workload.is_vectorized:
        return ""
    needed = [name for name in (AVX512, AVX) if name in offered][:1]
    if BF16 in offered and any(case.arithmetic == "bf16" for case in workload.cases):
        needed.append(BF16)
    used: dict[str, set[str]] = {library_of(peer): set() for peer in measurement.peers}
    for timings in measurement.timings:
        for peer in measurement.peers:
            used[library_of(peer)].update(instructions.in_use(timings.instructions[peer]))
    for library, sets in used.items():
        # Products of tiles replace both, and are faster.
        if AMX not in sets and (missing := [name for name in needed if name not in sets]):
            return (
                f"Withheld, because {library} did not use {' or '.join(missing)}, "
                "which the processor has."
            )
    return ""


def share_of_limit_for_floats(workload: Workload, peer: Entry, limits: Limits) -> float:
    in_floats = (limits.least_seconds(replace(case, arithmetic="f32")) for case in workload.cases)
    return geometric_mean(in_floats) / peer.seconds


def too_slow_for_integers(workload: Workload, peer: Entry, limits: Limits) -> str:
    if not all(case.arithmetic in INTEGER_ARITHMETIC for case in workload.cases):
        return ""
    share = share_of_limit_for_floats(workload, peer, limits)
    if share >= LEAST_SHARE_OF_FLOATS:
        return ""
    return f"Withheld, because the fastest peer reached only {share:.0%} of the limit for f32."


def judge(measurement: Measurement, limits: Limits, offered: AbstractSet[str]) -> Row:
    """Makes a measurement's row, with an objection if its ratio must not be published."""
    workload = measurement.workload
    fastest = ratios.entry(measurement, measurement.peers, limits)
    is_compute_bound = all(map(limits.is_compute_bound, workload.cases))
    share = fastest.share_of_limit
    # The caches cannot feed AMX at its peak rate, so that rate is no measure of a peer's build.
    if is_compute_bound and AMX in offered and workload.cases[0].arithmetic == "bf16":
        share = share_of_limit_for_floats(workload, fastest, limits)
    has_slow_peer = is_compute_bound and share < SLOW_SHARE
    objection = lacking_instructions(measurement, offered)
    if not objection and has_slow_peer:
        objection = too_slow_for_integers(workload, fastest, limits)
    if not objection and has_slow_peer and not (workload.slow_peer_reason or workload.caveat):
        objection = f"{UNEXPLAINED} {share:.0%} of the limit."
    return Row(
        workload.name,
        ours=ratios.entry(measurement, measurement.ours, limits),
        fastest=fastest,
        peers=[ratios.entry(measurement, [peer], limits) for peer in measurement.peers],
        objection=objection,
        has_slow_peer=has_slow_peer,
    )


def reconsider(row: Row, workload: Workload) -> Row:
    """Releases a row whose slow peer has been explained since it was measured."""
    is_explained = row.objection.startswith(UNEXPLAINED) and workload.slow_peer_reason
    return replace(row, objection="") if is_explained else row
