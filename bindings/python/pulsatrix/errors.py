# Generated from include/pulsatrix.h; `make header` renews it.
"""An exception for each status."""


class Error(Exception):
    """The base of all errors that the library reports."""


class ArgumentError(Error, ValueError):
    """A missing argument, an unknown constant or flag, or a number outside its range."""


class HandleError(Error):
    """A handle that has been freed, is of another kind, or never was one."""


class ShapeError(Error, ValueError):
    """A tensor has a shape that the call does not take."""


class DtypeError(Error, TypeError):
    """A tensor has a dtype that the call does not take."""


class WrongDeviceError(Error, ValueError):
    """An operand belongs to another device."""


class BoundsError(Error, ValueError):
    """A view reaches outside its buffer."""


class OverlapError(Error, ValueError):
    """An output overlaps itself or another operand."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the device has too little free memory."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, but this device, processor or version cannot do it."""


class UnavailableError(Error):
    """The device or its back end is not there."""


class DataError(Error, ValueError):
    """A fault in the values: a bad index, an integer zero divisor, a loss or gradient that is
    not finite. Outputs are unspecified, no update is applied, and the device goes on
    working.
    """


class IoError(Error, OSError):
    """The system could not read or write a file."""


class FormatError(Error, ValueError):
    """A file is damaged, or of another format."""


class NotFoundError(Error, LookupError):
    """No op, parameter or entry has that name."""


class StateError(Error):
    """The call does not fit what came before it."""


class BusyError(Error):
    """The object is in a fit, or in the call that this callback came from; or waiting for it
    could deadlock, as when its call has been in a callback for 10 seconds.
    """


class CallbackError(Error):
    """A callback failed; the message has its status."""


class BackendError(Error):
    """A vendor's driver or library failed; the message has its code."""


class DeviceLostError(Error):
    """The device no longer works, and every later call on it says so."""


class InternalError(Error):
    """A bug in the library."""


BY_STATUS: dict[int, type[Error]] = {
    1: ArgumentError,
    2: HandleError,
    3: ShapeError,
    4: DtypeError,
    5: WrongDeviceError,
    6: BoundsError,
    7: OverlapError,
    8: OutOfMemoryError,
    9: UnsupportedError,
    10: UnavailableError,
    11: DataError,
    12: IoError,
    13: FormatError,
    14: NotFoundError,
    15: StateError,
    16: BusyError,
    17: CallbackError,
    18: BackendError,
    19: DeviceLostError,
    20: InternalError,
}
