"""The errors that napc raises for bad input or a missing tool. Any other exception is a bug."""


class NapcError(Exception):
    """A fault whose message names the cause and the fix."""


class BackendError(NapcError, RuntimeError):
    """A backend cannot be built or run here."""


class BundleError(NapcError, ValueError):
    """A bundle or a weights file is damaged, too new, or made for another network."""


class ArgumentError(NapcError, ValueError):
    """A call was given an array, a name or a file that it cannot use."""
