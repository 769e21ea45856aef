"""A language model in llama.cpp, through the bindings of its C API in llama-cpp-python."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bench import files, gguf_files, llm
from bench.arrays import Floats
from bench.workload import BenchError, Contender, Trial

RESCALES_OFTEN = (
    "The limit counts only the integer products, but these formats also need the weights to be "
    "unpacked, and the sums to be scaled for each small group of weights."
)
NO_AMX_FOR_BF16 = (
    "llama.cpp does not use AMX for bf16, and Intel's vector instruction for that type is slower "
    "than its f32 instructions."
)


def contenders(prepare: Callable[..., Trial]) -> tuple[Contender, ...]:
    """`prepare` receives the argument `flash_attention`."""
    return tuple(
        Contender(name, functools.partial(prepare, flash_attention=is_on), ("llama_cpp",))
        for name, is_on in (("llama.cpp", False), ("llama.cpp, flash attention", True))
    )


@functools.cache
def _start() -> object:
    """Returns the callback that silences the library, which the cache keeps alive."""
    import llama_cpp

    silence = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(silence, None)
    llama_cpp.llama_backend_init()
    return silence


def gguf_file(kind: str) -> Path:
    """Returns the model's file in F32, BF16, Q8_0 or Q4_0."""
    write = _write_floats if kind in ("F32", "BF16") else _quantize
    return files.generated(f"llm-{kind}.gguf", functools.partial(write, kind))


def _write_floats(kind: str, path: Path) -> None:
    import gguf

    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, llm.BLOCKS), []
    for name, values in llm.weights():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring channels together, and transformers a head's halves.
            halves = values.reshape(-1, 2, llm.HEAD_SIZE // 2, llm.WIDTH)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        stored = kind if values.ndim == 2 else "F32"
        renamed = names.get_name(name, try_suffixes=(".weight",))
        tensors.append((renamed, gguf.quantize(values, gguf.GGMLQuantizationType[stored]), stored))
    gguf_files.write(path, llm.SIZES, tensors)


def _quantize(kind: str, path: Path) -> None:
    """Uses llama.cpp's own quantizer, which keeps the token table in Q8_0 as in published files."""
    import llama_cpp

    _start()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(gguf_file("F32")), bytes(path), ctypes.byref(options)):
        raise BenchError(f"llama.cpp did not quantize the model to {kind}")


def _forget_mapped_pages(path: Path) -> None:
    """A repacked weight would count twice in the peak memory, as its copy and in the mapped file.

    The pages that are still needed come back before any timing. Reading the file instead of mapping
    it would also avoid that, but it makes llama.cpp slower.
    """
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(str(path.resolve())):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
    # This resets the process's peak to what is resident now.
    Path("/proc/self/clear_refs").write_text("5")


class Llama:
    """It has llama.cpp's defaults, which repack the weights and keep keys and values in f16."""

    def __init__(
        self, path: Path, threads: int, context: int, *, flash_attention: bool, sequences: int = 1
    ) -> None:
        import llama_cpp as lib

        _start()
        self._lib = lib
        model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
        _forget_mapped_pages(path)
        options = lib.llama_context_default_params()
        options.n_ctx, options.n_seq_max = context * sequences, sequences
        options.n_threads, options.n_threads_batch = threads, threads
        options.flash_attn_type = (
            lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash_attention
            else lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._context = model and lib.llama_init_from_model(model, options)
        self._vocabulary = model and lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        if not self._context:
            raise BenchError(f"llama.cpp did not load {path.name}")
        self._batch = lib.llama_batch_init(sequences, 0, 1)
        self._batch.n_tokens = sequences
        for row in range(sequences):
            self._batch.n_seq_id[row], self._batch.seq_id[row][0] = 1, row
            self._batch.logits[row] = True

    def generate(self, prompt: Sequence[int], count: int) -> None:
        """Makes so many greedy tokens."""
        self.forget()
        for _ in range(count):
            prompt = [int(self.feed(prompt).argmax())]

    def forget(self) -> None:
        self._lib.llama_memory_clear(self._lib.llama_get_memory(self._context), False)

    def feed(self, tokens: Sequence[int]) -> Floats:
        """Returns the last token's logits, which last until the next call."""
        lib, ids = self._lib, (ctypes.c_int32 * len(tokens))(*tokens)
        if lib.llama_decode(self._context, lib.llama_batch_get_one(ids, len(tokens))):
            raise BenchError("llama.cpp did not decode the tokens")
        return np.ctypeslib.as_array(
            lib.llama_get_logits_ith(self._context, -1), (self._vocabulary,)
        )

    def step(self, tokens: Sequence[int], position: int) -> Floats:
        """Feeds a token of each sequence, and returns their logits as `feed` does."""
        for row, token in enumerate(tokens):
            self._batch.token[row], self._batch.pos[row] = token, position
        if self._lib.llama_decode(self._context, self._batch):
            raise BenchError("llama.cpp did not decode the batch")
        logits = self._lib.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(tokens), self._vocabulary))
