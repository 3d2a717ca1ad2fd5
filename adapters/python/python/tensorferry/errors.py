"""One class for each of the Rust library's `ErrorKind`s."""

__all__ = [
    "AlreadyRegisteredError",
    "BackendError",
    "CompileError",
    "DTypeMismatchError",
    "DeviceLostError",
    "Error",
    "FormatError",
    "FullNowError",
    "InvalidInputError",
    "IoError",
    "NeverFitsError",
    "NotFoundError",
    "NotRegisteredError",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "SharedError",
    "UnavailableError",
    "UnsupportedError",
]


class Error(RuntimeError):
    """Whatever goes wrong in tensorferry."""


class InvalidInputError(Error, ValueError):
    """An argument makes no sense."""


class DTypeMismatchError(Error, TypeError):
    """The element type is not the tensor's."""


class OutOfBoundsError(Error, IndexError):
    """A range or a length does not fit the tensor."""


class FullNowError(Error):
    """The request fits the budget, but not beside what is in use, or the host's budget is taken."""


class NeverFitsError(Error):
    """The request exceeds a budget."""


class SharedError(Error):
    """A tensor that has other handles would have had to be copied."""


class OutOfMemoryError(Error):
    """The driver or the operating system has no more memory."""


class NotRegisteredError(Error):
    """There is no such platform."""


class AlreadyRegisteredError(Error):
    """There is such a platform already."""


class UnavailableError(Error):
    """This machine lacks the driver or the device, or the device belongs to a parent process."""


class UnsupportedError(Error):
    """The device or the format cannot do this."""


class CompileError(Error):
    """A kernel does not compile."""


class IoError(Error, OSError):
    """A file could not be read or written."""


class NotFoundError(IoError, FileNotFoundError):
    """A file or a folder does not exist."""


class FormatError(Error):
    """A file is not what it should be."""


class BackendError(Error):
    """One operation failed on the device, which stays usable."""


class DeviceLostError(Error):
    """The device is gone. Tensors that have a host copy stay readable."""
