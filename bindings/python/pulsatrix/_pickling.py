"""Pickling and copying the objects that own a handle."""

import copy
import tempfile
from pathlib import Path
from typing import Any, Self


class Unpicklable:
    """Refuses `pickle` and `copy`, which would otherwise fail obscurely or share the handle."""

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled or copied: create another where you need it"
        )


class Copyable:
    """`copy.copy` and `copy.deepcopy` give an object with a handle of its own.

    The other attributes, such as those of a subclass, are copied as Python usually does.
    """

    c: Any

    def _copy_handle(self, source: Self) -> None:
        raise NotImplementedError

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "c"}

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(self._attributes())
        twin._copy_handle(self)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self.__copy__()
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin


class Picklable(Copyable):
    """A pickle holds the files that `save` writes, so later versions read it as they do those."""

    def _save_handle(self, folder: Path) -> None:
        raise NotImplementedError

    def _load_handle(self, folder: Path) -> None:
        raise NotImplementedError

    def _copy_handle(self, source: Self) -> None:
        self._load_files(source._files())

    def _files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self._save_handle(Path(folder))
            return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def _load_files(self, files: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            self._load_handle(Path(folder))

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self),), (self._attributes(), self._files())

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, bytes]]) -> None:
        attributes, files = state
        vars(self).update(attributes)
        self._load_files(files)


def _blank(kind: type[object]) -> object:
    return object.__new__(kind)
