"""The errors that the package raises."""

import pickle


class PipeError(RuntimeError):
    """The pipeline cannot give the result that one device would. The message names the cause and a way out."""


class PipeConfigError(PipeError, ValueError):
    """A setting or an input that cannot work."""


def portable_error(error: BaseException) -> Exception:
    """A copy of the error that can be raised on other ranks."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return PipeError(f"{type(error).__name__}: {error}")


class Exhausted(StopIteration):
    """A step's `dataloader_iter` has ended, which it does on all ranks at the same point."""
