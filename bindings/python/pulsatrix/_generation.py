"""Generating tokens: for one prompt, for many, or as a stream of text."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from pulsatrix._builders import Builders
from pulsatrix._call import Call
from pulsatrix._callbacks import calling_back, status_of
from pulsatrix._convert import read
from pulsatrix._objects import State
from pulsatrix._pickling import Unpicklable
from pulsatrix._tokenizer import Tokenizer
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import GenerateOptions, Generation


@dataclass(frozen=True, kw_only=True)
class Continuation(Generation):
    tokens: list[int]
    """The new ones, an end token included."""
    text: str
    """Their text, without special tokens and up to a stop string. It needs a tokenizer."""
    log_probabilities: list[float]
    """Of each token, if the options ask for them."""
    top_log_probabilities: list[dict[int, float]]
    """For each token, the most likely ones in its place, if the options ask for them."""


class StopFlag(Unpicklable):
    """Ends the generations that were given it, when any thread sets it."""

    def __init__(self) -> None:
        self.c = ffi.new("px_bool *")

    def set(self) -> None:
        self.c[0] = 1

    def clear(self) -> None:
        self.c[0] = 0


class ReplyOptions(GenerateOptions, total=False):
    """The options of a generation. A callback may return STOP to end its reply."""

    state: State | None
    """Keeps the prompt and the reply, so that a later prompt which begins with them costs less."""
    append: bool
    """Whether the prompt follows what the state has, and is not the whole conversation."""
    end_tokens: Iterable[int] | None
    """They replace those of the model's folder."""
    stop_strings: str | Sequence[str]
    """A reply ends before the first of them. They need a tokenizer."""
    stop: StopFlag | None
    on_token: Callable[[int], object] | None
    """Gets each new token."""
    on_logits: Callable[[NDArray[np.int32], NDArray[np.float32]], object] | None
    """Gets the tokens so far and the logits of the next, which it may change in place."""


@dataclass
class _Reply:
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    top: list[dict[int, float]] = field(default_factory=list)

    def add(self, event: Any, settings: Any) -> None:
        self.pieces.append(str(ffi.unpack(event.text, event.text_bytes), "utf-8"))
        if event.token < 0:
            return
        self.tokens.append(event.token)
        if settings.log_probabilities or settings.top_log_probabilities:
            self.log_probabilities.append(event.log_probability)
        if count := event.top_count:
            columns = event.top_tokens[0:count], event.top_log_probabilities[0:count]
            self.top.append(dict(zip(*columns, strict=True)))

    def finished(self, result: Any) -> Continuation:
        return read(
            Continuation,
            result,
            tokens=self.tokens,
            text="".join(self.pieces),
            log_probabilities=self.log_probabilities,
            top_log_probabilities=self.top,
        )


class Generating(Builders):
    """The methods of a Model that generate."""

    def generate(
        self,
        prompt: Iterable[int],
        max_tokens: int,
        *,
        tokenizer: Tokenizer | None = None,
        **options: Unpack[ReplyOptions],
    ) -> Continuation:
        """Continues a prompt. With a tokenizer, the result has the reply's text too."""
        return self._generate([prompt], max_tokens, tokenizer, options)[0]

    def generate_batch(
        self,
        prompts: Iterable[Iterable[int]],
        max_tokens: int,
        *,
        tokenizer: Tokenizer | None = None,
        seeds: Sequence[int] = (),
        **options: Unpack[ReplyOptions],
    ) -> list[Continuation]:
        """Continues several prompts at once. `seeds` may give each a seed of its own."""
        return self._generate(prompts, max_tokens, tokenizer, options, seeds=seeds)

    def stream(
        self,
        prompt: Iterable[int],
        max_tokens: int,
        tokenizer: Tokenizer,
        **options: Unpack[ReplyOptions],
    ) -> Generator[str, None, Continuation]:
        """Yields the text of a reply in pieces, while another thread generates it.

        Closing the iterator, or Ctrl-C while it waits, sets the flag `stop`.
        """
        stop = options["stop"] = options.get("stop") or StopFlag()
        pieces = queue.SimpleQueue[str | Continuation | BaseException]()

        def work() -> None:
            try:
                pieces.put(self._generate([prompt], max_tokens, tokenizer, options, pieces.put)[0])
            except BaseException as error:
                pieces.put(error)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        try:
            while isinstance(item := pieces.get(), str):
                yield item
        except BaseException:
            stop.set()
            raise
        finally:
            thread.join()
        if isinstance(item, BaseException):
            raise item
        return item

    def _generate(
        self,
        prompts: Iterable[Iterable[int]],
        max_tokens: int,
        tokenizer: Tokenizer | None,
        options: ReplyOptions,
        on_text: Callable[[str], object] | None = None,
        seeds: Sequence[int] = (),
    ) -> list[Continuation]:
        call, rows = Call(self.device), [list(prompt) for prompt in prompts]
        settings, replies = _settings(call, options), [_Reply() for _ in rows]
        settings.tokenizer = tokenizer.c if tokenizer else ffi.NULL
        settings.seeds = call.keep(ffi.new("uint64_t[]", list(seeds)))
        settings.seed_count = len(seeds)
        on_token, on_logits = options.get("on_token"), options.get("on_logits")

        def receive(event: Any) -> int:
            reply = replies[event.sequence]
            reply.add(event, settings)
            if on_text and reply.pieces[-1]:
                on_text(reply.pieces[-1])
            return status_of(on_token(event.token) if on_token and event.token >= 0 else None)

        def edit(_: int, tokens: Any, token_count: int, logits: Any, count: int) -> int:
            # The callback gets copies, since it may keep them for longer than the memory lasts.
            so_far = np.frombuffer(ffi.buffer(tokens, 4 * token_count), np.int32).copy()
            own = np.frombuffer(ffi.buffer(logits, 4 * count), np.float32)
            edited = own.copy()
            answer = on_logits(so_far, edited) if on_logits else None
            own[:] = edited
            return status_of(answer)

        state, ids = options.get("state"), [token for row in rows for token in row]
        results = ffi.new("px_generation[]", max(len(rows), 1))
        results[0].struct_size = ffi.sizeof("px_generation")
        with ExitStack() as stack:
            settings.on_event = stack.enter_context(calling_back("px_event_callback", receive))
            if on_logits:
                settings.on_logits = stack.enter_context(calling_back("px_logits_callback", edit))
            handles = self.c, state.c if state else ffi.NULL
            request = ids, len(ids), [len(row) for row in rows], len(rows), max_tokens, settings
            check(lib.px_model_generate_batch(*handles, *request, ffi.NULL, results))
        return [reply.finished(results + index) for index, reply in enumerate(replies)]


def _settings(call: Call, options: ReplyOptions) -> Any:
    own = ReplyOptions.__optional_keys__ - GenerateOptions.__optional_keys__
    plain = {name: value for name, value in options.items() if name not in own}
    settings = call.struct("px_generate_options", plain)
    if options.get("append"):
        settings.flags |= lib.PX_GENERATE_APPEND
    if (end_tokens := options.get("end_tokens")) is not None:
        settings.end_tokens = ends = call.keep(ffi.new("int32_t[]", list(end_tokens)))
        settings.end_token_count = len(ends)
        settings.flags |= 0 if len(ends) else lib.PX_GENERATE_IGNORE_END
    strings = options.get("stop_strings", ())
    strings = [strings] if isinstance(strings, str) else strings
    settings.stop_strings, settings.stop_string_count = call.texts(strings)
    if stop := options.get("stop"):
        settings.stop = stop.c
    return settings
