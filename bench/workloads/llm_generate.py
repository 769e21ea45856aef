"""A language model's two speeds: reading a prompt, and making tokens one by one."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import llama_peer, llm
from bench.abi import Pulsatrix, pulsatrix
from bench.arrays import Floats, empty
from bench.workload import (
    INTEGER_ARITHMETIC,
    Arithmetic,
    Case,
    Settings,
    Trial,
    Workload,
    repeating,
)


@dataclass(frozen=True)
class Job:
    prompt_tokens: int
    new_tokens: int
    # The logits that follow so many given tokens are compared, since rounding may change a choice.
    compared_tokens: int


DECODE, PROMPT = Job(1, 64, 16), Job(512, 1, 512)


@dataclass(frozen=True)
class Format:
    suffix: str
    gguf_kind: str
    arithmetic: Arithmetic
    # For each weight of the blocks, and of the token table.
    bytes_each: tuple[float, float]
    tolerance: float

    @property
    def is_quantized(self) -> bool:
        return self.arithmetic in INTEGER_ARITHMETIC


# llama.cpp always rounds keys and values to f16, and quantized products round their inputs to int8.
F32 = Format("", "F32", "f32", (4, 4), 0.01)
BF16 = Format("-bf16", "BF16", "bf16", (2, 2), 0.04)
Q8 = Format("-q8", "Q8_0", "int8", (34 / 32, 34 / 32), 0.1)
Q4 = Format("-q4", "Q4_0", "int4", (18 / 32, 34 / 32), 0.1)


def following(px: Pulsatrix, tokens: NDArray[np.int64], last: Floats) -> Any:
    """Makes a callback that keeps each row's latest logits, and forces the row's next token."""

    def follow(_user: Any, row: int, _so_far: Any, position: int, logits: Any, count: int) -> int:
        last[row] = np.frombuffer(px.ffi.buffer(logits, 4 * count), np.float32)
        logits[tokens[row, position % tokens.shape[1]]] = 1e9
        return int(px.lib.PX_OK)

    return px.ffi.callback("px_logits_callback", follow)


def ours(job: Job, form: Format, settings: Settings, _: Case) -> Trial:
    px = pulsatrix(settings)
    lib = px.lib
    if form.is_quantized:
        model = px.load_pretrained(llama_peer.gguf_file(form.gguf_kind))
    else:
        model = llm.our_model(px, dtype=getattr(lib, f"PX_DTYPE_{form.arithmetic.upper()}"))
    tokens, last = llm.tokens(1, job.compared_tokens), empty(1, llm.VOCABULARY)
    ids, made = px.ffi.new("int32_t[]", tokens[0].tolist()), px.ffi.new("int32_t[]", job.new_tokens)

    def generate(count: int, **more: Any) -> None:
        options = px.options("px_generate_options", flags=lib.PX_GENERATE_IGNORE_END, **more)
        px.check(
            lib.px_model_generate(model, ids, job.prompt_tokens, count, options, made, px.null)
        )

    def result() -> Floats:
        generate(job.compared_tokens - job.prompt_tokens + 1, on_logits=following(px, tokens, last))
        return last.ravel()

    timed = partial(generate, job.new_tokens)
    return Trial(repeating(timed, units=job.new_tokens), result)


def llama_cpp(job: Job, kind: str, settings: Settings, _: Case, *, flash_attention: bool) -> Trial:
    context = job.prompt_tokens + job.new_tokens
    model = llama_peer.Llama(
        llama_peer.gguf_file(kind), settings.threads, context, flash_attention=flash_attention
    )
    tokens = llm.tokens(1, job.compared_tokens)[0].tolist()

    def result() -> Floats:
        starts = range(0, job.compared_tokens, job.prompt_tokens)
        return [np.array(model.feed(tokens[at : at + job.prompt_tokens])) for at in starts][-1]

    timed = partial(model.generate, tokens[: job.prompt_tokens], job.new_tokens)
    return Trial(repeating(timed, units=job.new_tokens), result)


def write_files(kind: str) -> None:
    llm.folder()
    llama_peer.gguf_file(kind)


def workload(job: Job, form: Format, must: float, goal: float) -> Workload:
    weight_bytes = form.bytes_each[0] * llm.BLOCK_WEIGHTS + form.bytes_each[1] * llm.HEAD_WEIGHTS
    in_floats = llm.attention_flops(job.prompt_tokens) * form.is_quantized
    flops = llm.forward_flops(job.prompt_tokens, predicted=1) - in_floats
    case = Case("a pass", flops, weight_bytes, arithmetic=form.arithmetic, float_flops=in_floats)
    if job == DECODE:
        name, headline = "llm-decode", "SmolLM2-135M, generating"
        work = f"SmolLM2-135M makes {job.new_tokens} greedy tokens; the time of one"
    else:
        name, headline = "llm-prompt", "SmolLM2-135M, reading a prompt"
        work = f"SmolLM2-135M reads a prompt of {job.prompt_tokens} tokens"
    precision = form.gguf_kind if form.is_quantized else form.arithmetic
    reason = llama_peer.NO_AMX_FOR_BF16 if form.arithmetic == "bf16" else ""
    reason = llama_peer.RESCALES_OFTEN if form.is_quantized else reason
    return Workload(
        name=name + form.suffix,
        description=f"{work}; {precision}",
        cases=(case,),
        ours=partial(ours, job, form),
        peers=llama_peer.contenders(partial(llama_cpp, job, form.gguf_kind)),
        must=must,
        goal=goal,
        tolerance=form.tolerance,
        repeats=1,
        slow_peer_reason=reason if job == PROMPT else "",
        write_files=partial(write_files, form.gguf_kind),
        headline=f"{headline}; {precision}",
    )


WORKLOADS = (
    workload(DECODE, F32, must=1.15, goal=1.4),
    workload(DECODE, BF16, must=1.15, goal=1.4),
    workload(DECODE, Q8, must=1.15, goal=1.5),
    workload(DECODE, Q4, must=1.15, goal=1.5),
    *(workload(PROMPT, form, must=1.3, goal=2) for form in (F32, BF16, Q8, Q4)),
)
