"""Text to token ids and back."""

from collections.abc import Iterable

from pulsatrix._convert import fetch_text, file_path
from pulsatrix._methods import TokenizerMethods
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import FilePath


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

    def decode(self, tokens: Iterable[int], *, special: bool = True) -> str:
        """Without `special`, it leaves those tokens out."""
        ids = list(tokens)
        return fetch_text(lib.px_tokenizer_decode, self.c, ids, len(ids), _flags(special))


def _flags(special: bool) -> int:
    return 0 if special else int(lib.PX_TOKENIZER_NO_SPECIAL)
