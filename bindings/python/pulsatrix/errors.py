# Generated from include/pulsatrix.h; `make header` renews it.
"""An exception for each status."""


class Error(Exception):
    """The base of all errors that the library reports."""


class ArgumentError(Error, ValueError):
    """An argument is missing, or is an unknown constant or flag, or a number outside its range."""


class HandleError(Error):
    """A handle has been freed, is of the wrong type, or was never valid."""


class ShapeError(Error, ValueError):
    """A tensor has a shape that the call does not accept."""


class DtypeError(Error, TypeError):
    """A tensor has a dtype that the call does not accept."""


class WrongDeviceError(Error, ValueError):
    """An operand belongs to another device."""


class BoundsError(Error, ValueError):
    """A view reaches outside its buffer."""


class OverlapError(Error, ValueError):
    """An output overlaps itself or another operand."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the device has too little free memory."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, but this device, processor or library version does not support it."""


class UnavailableError(Error):
    """The device or its back end is not available."""


class DataError(Error, ValueError):
    """The data is invalid: for example, an index is out of range, an integer is divided by
    zero, or a loss or gradient is not finite. The outputs are unspecified, no update is
    applied, and the device remains usable.
    """


class IoError(Error, OSError):
    """The operating system could not read or write a file."""


class FormatError(Error, ValueError):
    """A file is damaged or has the wrong format."""


class NotFoundError(Error, LookupError):
    """No op, parameter or entry has the given name."""


class StateError(Error):
    """The call is not valid in the state that earlier calls have left."""


class BusyError(Error):
    """The object is in use by a fit, or by the call that invoked the current callback. This
    error also occurs if waiting for the object could deadlock, for example when the call
    that has locked it has been in a callback for 10 seconds.
    """


class CallbackError(Error):
    """A callback failed. The error message includes the status that it returned."""


class BackendError(Error):
    """A vendor's driver or library failed. The error message includes the vendor's error code."""


class DeviceLostError(Error):
    """The device has stopped working. Every later call on the device reports this error."""


class InternalError(Error):
    """The library has an internal bug."""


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
