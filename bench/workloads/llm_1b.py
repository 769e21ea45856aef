"""A quantized language model of a usual size, at the start of a text and deep in one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bench import gguf_files, llama_1b, llama_peer, llm, torch_device, torch_ways
from bench.abi import pulsatrix
from bench.arrays import Floats, empty
from bench.workload import Case, Settings, Trial, Workload, repeating
from bench.workloads import gpt2_decode

DEPTH, PROMPT_TOKENS, NEW_TOKENS = 2048, 256, 8
AT_START, DEEP = "at the start", f"from a depth of {DEPTH:,} on"
# The deep cases go on with their text in every round, and this leaves room for twenty.
CONTEXT = DEPTH + 20 * PROMPT_TOKENS
TOKENS = np.random.default_rng(0).integers(llama_1b.VOCABULARY, size=(1, PROMPT_TOKENS))

# Takes so many of the tokens, and gives the logits after the last.
Feed = Callable[[int], Floats]


def trial(piece: int, case: Case, feed: Feed, from_start: Callable[[int, int], object]) -> Trial:
    """`from_start` reads a prompt of a new text, and makes so many tokens."""
    count = NEW_TOKENS if piece == 1 else 1
    if case.name == AT_START:
        logits = np.array(feed(16))
        return Trial(repeating(partial(from_start, piece, count), units=count), lambda: logits)
    logits = [np.array(feed(PROMPT_TOKENS)) for _ in range(DEPTH // PROMPT_TOKENS)][-1]
    return Trial(repeating(lambda: [feed(piece) for _ in range(count)], count), lambda: logits)


def ours(piece: int, settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    lib, model = px.lib, px.load_pretrained(llama_1b.gguf_file())
    state = px.create("px_state *", lib.px_state_create, px.device, CONTEXT)
    ids, made = px.ffi.new("int32_t[]", TOKENS[0].tolist()), px.ffi.new("int32_t[]", NEW_TOKENS)
    options = px.options("px_generate_options", flags=lib.PX_GENERATE_IGNORE_END)
    logits = empty(1, llama_1b.VOCABULARY)

    def feed(count: int) -> Floats:
        tokens, out = px.wrap(TOKENS[:, :count]), px.wrap(logits)
        px.check(lib.px_model_feed(model, state, tokens, 1, out, 1))
        last: Floats = logits[0]
        return last

    def from_start(prompt: int, count: int) -> None:
        px.check(lib.px_model_generate(model, ids, prompt, count, options, made, px.null))

    return trial(piece, case, feed, from_start)


def llama_cpp(piece: int, settings: Settings, case: Case, *, flash_attention: bool) -> Trial:
    path, tokens = llama_1b.gguf_file(), TOKENS[0].tolist()
    model = llama_peer.Llama(path, settings.threads, CONTEXT, flash_attention=flash_attention)
    return trial(
        piece,
        case,
        lambda count: model.feed(tokens[:count]),
        lambda prompt, count: model.generate(tokens[:prompt], count),
    )


def case(name: str, piece: int, depth: int) -> Case:
    """Only the last position is needed after the last block's attention."""
    width, blocks = llama_1b.WIDTH, llama_1b.BLOCKS
    unneeded = (piece - 1) * width * (width + 3 * llama_1b.INNER)
    products = piece * llama_1b.BLOCK_WEIGHTS - unneeded + llama_1b.HEAD_WEIGHTS
    attention = 2 * blocks * width * piece * (depth + piece / 2)
    # Keys and values take at least two bytes each.
    traffic_bytes = llama_1b.BYTES + 4 * blocks * llama_1b.KEYS * depth
    return Case(name, 2 * products, traffic_bytes, arithmetic="int4", float_flops=2 * attention)


def workload(name: str, piece: int, work: str, headline: str) -> Workload:
    # The text has grown so long by the middle one of five rounds.
    depth = DEPTH + 3 * max(piece, NEW_TOKENS)
    return Workload(
        name=name,
        description=f"The shapes of Llama 3.2 1B in Q4_K_M, {AT_START} and {DEEP}: {work}",
        cases=(case(AT_START, piece, 0), case(DEEP, piece, depth)),
        ours=partial(ours, piece),
        peers=llama_peer.contenders(partial(llama_cpp, piece)),
        must=1.0,
        goal=1.3,
        tolerance=0.1,
        repeats=1,
        slow_peer_reason=llama_peer.RESCALES_OFTEN if piece > 1 else "",
        process_per_case=True,
        write_files=llama_1b.gguf_file,
        headline=f"Llama 3.2 1B, {headline}; Q4_K_M",
    )


WORKLOADS = (
    workload("llm-1b-decode", 1, "the time of one token", "generating"),
    workload(
        "llm-1b-prompt",
        PROMPT_TOKENS,
        f"a prompt of {PROMPT_TOKENS} tokens",
        "reading a prompt",
    ),
)


def gpu_sizes(settings: Settings) -> gguf_files.Sizes:
    tiny = replace(llama_1b.SIZES, vocabulary=64, width=256, inner=256, blocks=1)
    return tiny if settings.quick else llama_1b.SIZES


def ours_on_gpu(settings: Settings, case: Case) -> Trial:
    """Quantizes while loading, because the GPU kit lacks the package that writes GGUF files."""
    px, sizes = pulsatrix(settings), gpu_sizes(settings)
    options = {"quantization": px.lib.PX_QUANTIZATION_Q4_K} if case.name == "Q4_K_M" else {}
    model = px.load_pretrained(llm.folder(sizes), dtype=px.lib.PX_DTYPE_BF16, **options)
    return gpt2_decode.our_trial(settings, model, sizes.vocabulary)


def transformers_on_gpu(settings: Settings, _: Case) -> Trial:
    import torch
    from transformers import AutoModelForCausalLM

    folder = llm.folder(gpu_sizes(settings))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return gpt2_decode.transformers_trial(settings, model.to(torch_device.name(settings)))


def on_gpu(settings: Settings) -> Workload:
    tokens = f"{gpt2_decode.NEW_TOKENS} greedy tokens after {gpt2_decode.PROMPT_TOKENS}"
    return replace(
        gpt2_decode.on_gpu(settings),
        name="llm-1b-decode",
        description=f"The shapes of Llama 3.2 1B, {tokens}; the limit is reading the weights once",
        cases=(
            Case("bf16", traffic_bytes=2 * (llama_1b.BLOCK_WEIGHTS + llama_1b.HEAD_WEIGHTS)),
            Case("Q4_K_M", traffic_bytes=llama_1b.BYTES),
        ),
        ours=ours_on_gpu,
        peers=(torch_ways.contender("transformers", transformers_on_gpu, ("transformers",)),),
        against_limit=True,
        must=0.5,
        goal=0.75,
        # Q4_K_M holds these weights almost exactly, so the logits can be compared with bf16's.
        tolerance=0.1,
        write_files=partial(llm.folder, gpu_sizes(settings)),
        caveat="transformers runs both cases in bf16.",
    )
