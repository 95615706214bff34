"""The errors that the package raises."""


class PipeError(RuntimeError):
    """The pipeline cannot give the result that one device would. The message names the cause and a way out."""


class PipeConfigError(PipeError, ValueError):
    """A setting or an input that cannot work."""
