"""Text to token ids and back."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Unpack

from numpy.typing import NDArray

from pulsatrix._call import Call
from pulsatrix._convert import fetch_text, file_path
from pulsatrix._methods import TokenizerMethods
from pulsatrix._tensor import adopt
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import EncodeOptions, FilePath


class TextBatch(NamedTuple):
    """The inputs of a text encoder, as int32 of (texts, length). Not all take the token types."""

    ids: NDArray[Any]
    mask: NDArray[Any]
    token_types: NDArray[Any]


class Tokenizer(TokenizerMethods):
    """A tokenizer.json of Hugging Face."""

    _c_type = "px_tokenizer"

    def __init__(self, path: FilePath) -> None:
        """Takes the file's path or its folder's."""
        self._create(lib.px_tokenizer_load, file_path(path))

    def encode(self, text: str, *, special: bool = True, parse_special: bool = False) -> list[int]:
        """Without `special`, it adds no such token as one that begins a text.

        Text that spells a control token stays text, unless `parse_special` is set.
        """
        data, count = text.encode(), ffi.new("size_t *")
        flags = _flags(special) | (lib.PX_TOKENIZER_PARSE_SPECIAL if parse_special else 0)
        arguments = self.c, data, len(data), flags
        # Nearly always enough, which spares encoding it twice.
        tokens = ffi.new("int32_t[]", len(data) + 16)
        status = lib.px_tokenizer_encode(*arguments, tokens, len(tokens), count)
        if status == lib.PX_ERROR_BOUNDS:
            tokens = ffi.new("int32_t[]", count[0])
            status = lib.px_tokenizer_encode(*arguments, tokens, len(tokens), count)
        check(status)
        return list(tokens[0 : count[0]])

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


def _flags(special: bool) -> int:
    return 0 if special else int(lib.PX_TOKENIZER_NO_SPECIAL)
