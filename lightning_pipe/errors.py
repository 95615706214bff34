"""The errors that the package raises."""

import pickle


class PipeError(RuntimeError):
    """The pipeline cannot give the result that one device would. The message names the cause and a way out."""


class PipeConfigError(PipeError, ValueError):
    """A setting or an input that cannot work."""


def portable_error(error: BaseException) -> Exception:
    """A picklable copy of the error, to raise on other ranks, or a `PipeError` with its text if it does not pickle."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return PipeError(f"{type(error).__name__}: {error}")


class Exhausted(StopIteration):
    """The `StopIteration` of the `dataloader_iter` that a step may take, which all ranks raise at the same point."""
