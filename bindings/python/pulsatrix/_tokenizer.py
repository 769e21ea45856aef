"""Text to token ids and back."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from numpy.typing import NDArray

from pulsatrix._call import Call
from pulsatrix._convert import fetch_text, file_path
from pulsatrix._handle import Handle
from pulsatrix._hub import resolve
from pulsatrix._methods import TokenizerMethods
from pulsatrix._pickling import Picklable
from pulsatrix._tensor import adopt
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import EncodeOptions, FilePath


class TextBatch(NamedTuple):
    """The inputs of a text encoder, as int32 of (texts, length). Not all take the token types."""

    ids: NDArray[Any]
    mask: NDArray[Any]
    token_types: NDArray[Any]


class Tokenizer(Picklable, TokenizerMethods):
    """A tokenizer.json of Hugging Face."""

    _c_type = "px_tokenizer"

    def __init__(self, path: FilePath) -> None:
        """Loads a tokenizer.json, a model's folder or a GGUF file. `path` may also be the name of
        a model on Hugging Face, as for `Model.load_pretrained`.
        """
        self._create(lib.px_tokenizer_load, file_path(resolve(path, ["tokenizer"])))

    def _save_handle(self, folder: Path) -> None:
        self.save(folder)

    def _load_handle(self, folder: Path) -> None:
        self._create(lib.px_tokenizer_load, file_path(folder))

    def encode(self, text: str, *, special: bool = True, parse_special: bool = False) -> list[int]:
        """Without `special`, it adds no such token as one that begins a text.

        Text that spells a control token stays text, unless `parse_special` is set.
        """
        data = text.encode()
        flags = _flags(special) | (lib.PX_TOKENIZER_PARSE_SPECIAL if parse_special else 0)
        return _fetch_tokens(
            len(data) + 16, lib.px_tokenizer_encode, self.c, data, len(data), flags
        )

    def encode_chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        **variables: object,
    ) -> list[int]:
        """Applies the model's chat template to messages, which are dicts of `role` and `content`.

        The tokens end with the opening of the reply, or with `continue_final_message` within the
        last message. The template also gets `variables`, such as `tools`. What a message says
        stays text, even where it spells a control token.
        """
        call, given = Call(None), json.dumps({**variables, "messages": list(map(dict, messages))})
        settings = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template": chat_template,
            "variables": given,
        }
        arguments = self.c, ffi.NULL, ffi.NULL, 0, call.struct("px_chat_options", settings)
        return _fetch_tokens(len(given) + 1024, lib.px_tokenizer_encode_chat, *arguments)

    def encode_batch(
        self, texts: Sequence[str], pairs: Sequence[str] = (), **options: Unpack[EncodeOptions]
    ) -> TextBatch:
        """Pads the texts to the longest. `pairs` may give each row a second text."""
        call, results = Call(None), [ffi.new("px_tensor *") for _ in TextBatch._fields]
        given = *call.texts(texts), *call.texts(pairs), call.options("px_encode_options", options)
        check(lib.px_tokenizer_encode_batch(self.c, call.device.c, *given, *results))
        return TextBatch(*(adopt(result, call.device).numpy() for result in results))

    def decode(self, tokens: Iterable[int], *, special: bool = True) -> str:
        """Without `special`, it leaves those tokens out."""
        ids = list(tokens)
        return fetch_text(lib.px_tokenizer_decode, self.c, ids, len(ids), _flags(special))


class Decoder(Handle):
    """Turns tokens into text as they arrive, in whole characters."""

    _c_type = "px_decoder"

    def __init__(
        self, tokenizer: Tokenizer, *, stop_strings: Sequence[str] = (), special: bool = True
    ) -> None:
        """The text ends before the first stop string. Without `special`, it has no such tokens."""
        call = Call(None)
        self._create(lib.px_decoder_create, tokenizer.c, *call.texts(stop_strings), _flags(special))

    def push(self, tokens: Iterable[int], *, end: bool = False) -> str:
        """Returns the text that these tokens make certain. With `end`, nothing is held back."""
        ids, flags = list(tokens), lib.PX_DECODER_END if end else 0
        return fetch_text(lib.px_decoder_push, self.c, ids, len(ids), flags)

    @property
    def stopped(self) -> bool:
        """Whether the text has reached a stop string."""
        check(lib.px_decoder_stopped(self.c, out := ffi.new("px_bool *")))
        return bool(out[0])


def _fetch_tokens(guess: int, function: Any, *arguments: object) -> list[int]:
    """The guess at their number is nearly always enough, which spares encoding twice."""
    tokens, count = ffi.new("int32_t[]", guess), ffi.new("size_t *")
    status = function(*arguments, tokens, len(tokens), count)
    if status == lib.PX_ERROR_BOUNDS:
        tokens = ffi.new("int32_t[]", count[0])
        status = function(*arguments, tokens, len(tokens), count)
    check(status)
    return list(tokens[0 : count[0]])


def _flags(special: bool) -> int:
    return 0 if special else int(lib.PX_TOKENIZER_NO_SPECIAL)
