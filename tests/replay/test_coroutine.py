import contextvars
import warnings

import pytest
import torch
from lightning_pipe.replay.coroutine import Ambience, Coroutine, autocast_depth
from torch.overrides import TorchFunctionMode

from lightning_pipe.compat import internals

VARIABLE = contextvars.ContextVar("variable", default="outer")


def settings():
    return (
        torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"),
        torch.ones(1).device.type, internals.top_saved_tensor_hooks() is None, autocast_depth(), VARIABLE.get(),
    )  # fmt: skip


def test_settings_stay_with_their_coroutine():
    seen, outer = [], settings()

    def body():
        VARIABLE.set("inner")
        with torch.no_grad(), torch.autocast("cpu"), torch.device("meta"), torch.autograd.graph.save_on_cpu():
            coroutine.suspend()
            seen.append(settings())
        seen.append(settings())

    coroutine = Coroutine(body, Ambience())
    coroutine.resume()
    assert settings() == outer
    coroutine.resume()
    assert settings() == outer
    assert seen == [(False, False, True, "meta", False, 1, "inner"), (*outer[:-1], "inner")]


def test_unwinding_runs_the_exits_and_leaves_the_settings():
    exits, outer = [], settings()

    def body():
        try:
            with torch.no_grad():
                coroutine.suspend()
        finally:
            exits.append(True)

    coroutine = Coroutine(body, Ambience())
    coroutine.resume()
    coroutine.unwind()
    assert (exits, settings()) == ([True], outer)


def test_coroutines_suspended_inside_torch_calls_end_in_any_order():
    class Suspending(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            coroutines[int(args[0])].suspend()
            return func(*args)

    def body(x):
        with Suspending():
            results.append(torch.neg(x))

    surroundings, results = Ambience(), []
    coroutines = [Coroutine(lambda x=torch.tensor(index): body(x), surroundings) for index in range(3)]  # noqa: B008
    for index in (0, 1, 2, 0, 2, 1):
        coroutines[index].resume()
    assert results == [0, -2, -1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.ones(1).var()
    assert "degrees of freedom" in str(caught[0].message)


def test_an_error_leaves_no_setting_behind():
    outer = settings()

    def body():
        torch.set_grad_enabled(False)
        raise KeyError

    with pytest.raises(KeyError):
        Coroutine(body, Ambience()).resume()
    assert settings() == outer
