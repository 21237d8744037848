"""The errors that end a command with a message and no traceback."""


class InputError(ValueError):
    """A bad file, option or setting. The message names the cause and the fix."""


class ProcessError(RuntimeError):
    """Another process of the same fit has gone."""
