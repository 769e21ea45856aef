# Generated from include/pulsatrix.h; `make header` renews it.
"""An exception for each status."""


class Error(Exception):
    """Has the message of px_last_error."""


class ArgumentError(Error, ValueError):
    """PX_ERROR_ARGUMENT. NULL, an unknown constant or flag, or a number outside its range."""


class HandleError(Error):
    """PX_ERROR_HANDLE. A handle that has been freed, is of another kind, or never was one."""


class ShapeError(Error, ValueError):
    """PX_ERROR_SHAPE."""


class DtypeError(Error, TypeError):
    """PX_ERROR_DTYPE."""


class WrongDeviceError(Error, ValueError):
    """PX_ERROR_WRONG_DEVICE. An operand belongs to another device."""


class BoundsError(Error, ValueError):
    """PX_ERROR_BOUNDS. A view reaches outside its buffer."""


class OverlapError(Error, ValueError):
    """PX_ERROR_OVERLAP. An output overlaps itself or another operand."""


class OutOfMemoryError(Error, MemoryError):
    """PX_ERROR_OUT_OF_MEMORY."""


class UnsupportedError(Error, NotImplementedError):
    """PX_ERROR_UNSUPPORTED. The request is valid, but this device, processor or version cannot
    do it.
    """


class UnavailableError(Error):
    """PX_ERROR_UNAVAILABLE. The device or its back end is not there."""


class DataError(Error, ValueError):
    """PX_ERROR_DATA. A fault in the values: a bad index, an integer zero divisor, a loss or
    gradient that is not finite. Outputs are unspecified, no update is applied, and the
    device goes on working.
    """


class IoError(Error, OSError):
    """PX_ERROR_IO. The system could not read or write a file."""


class FormatError(Error, ValueError):
    """PX_ERROR_FORMAT. A file is damaged, or of another format."""


class NotFoundError(Error, LookupError):
    """PX_ERROR_NOT_FOUND. No op, parameter or entry has that name."""


class StateError(Error):
    """PX_ERROR_STATE. The call does not fit what came before it."""


class BusyError(Error):
    """PX_ERROR_BUSY. The object is in a fit, or in the call that this callback came from; or
    waiting for it could deadlock, as when its call has been in a callback for 10 seconds.
    """


class CallbackError(Error):
    """PX_ERROR_CALLBACK. A callback failed; the message has its status."""


class BackendError(Error):
    """PX_ERROR_BACKEND. A vendor's driver or library failed; the message has its code."""


class DeviceLostError(Error):
    """PX_ERROR_DEVICE_LOST. The device no longer works, and every later call on it says so."""


class InternalError(Error):
    """PX_ERROR_INTERNAL. A bug in the library."""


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
