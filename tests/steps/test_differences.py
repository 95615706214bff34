"""What the manual lists as differing from one device, and as refused. Each item is pinned here."""

import contextlib
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lightning_pipe import PipeStrategy
from tests.parity.case import assert_close, fit
from tests.parity.plain import Residual
from tests.steps.helpers import assert_matches, assert_stops, case_of, usual

slow = pytest.mark.slow


def _fit(case, **settings):
    return fit(case, strategy=PipeStrategy(**settings), devices=2)[1:]


def assert_differs(ranks, case, **settings):
    results = ranks.run(2, _fit, case, **settings)
    with pytest.raises(AssertionError, match="is off by"):
        assert_close(results, *fit(case, devices=1))
    return results


class Dropping(Residual):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.3)


@slow
def test_draws_are_other_ones_and_the_same_for_any_cut(ranks):
    case = case_of(block=Dropping)
    first, second = (assert_differs(ranks, case, schedule="1f1b", split_points=[f"body.{at}"]) for at in (2, 4))
    torch.testing.assert_close(first[0][0] | first[1][0], second[0][0] | second[1][0])


class Printing(Residual):
    def forward(self, x):
        print(len(x))
        return super().forward(x)


def _printed():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        _fit(case_of(block=Printing), num_microbatches=4)
    return set(text.getvalue().split())


@slow
def test_a_submodule_prints_when_it_is_traced_and_for_each_microbatch(ranks):
    assert all({"8", "2", "1"} <= each for each in ranks.run(2, _printed))


class MixesLargeValues(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x - (x - x.clamp(-100, 100)).mean(0))
    backward = staticmethod(lambda ctx, gradient: gradient)


def mixes_large_values(net, x, y, index):
    return F.cross_entropy(net.head(MixesLargeValues.apply(net.body(x) * 100) / 100), y)


@slow
def test_rows_that_meet_only_for_untested_values_go_unseen(ranks):
    assert_differs(ranks, case_of(mixes_large_values))
    assert_matches(ranks, 2, case_of(mixes_large_values), num_microbatches=1)


def watches_the_head(net, x, y, index):
    if not net.global_step:
        net.head.register_full_backward_hook(lambda _, __, grads: net.seen.update(rows=len(grads[0])))
    return usual(net, x, y, index)


@slow
def test_a_modules_backward_hook_runs_on_its_holder_with_all_rows(ranks):
    assert [logs.get("rows") for _, logs in ranks.run(2, _fit, case_of(watches_the_head), schedule="1f1b")] == [None, 2]


def keeps_its_loss(net, x, y, index):
    net.note(has_history=hasattr(net, "last") and net.last.requires_grad)
    net.last = usual(net, x, y, index)
    return net.last


@slow
def test_a_kept_tensor_is_detached(ranks):
    assert fit(case_of(keeps_its_loss), devices=1)[2]["noted has_history 3"]
    assert not any(logs["noted has_history 3"] for _, logs in ranks.run(2, _fit, case_of(keeps_its_loss)))


def scaled_by_rank(net, x, y, index):
    return usual(net, x + net.global_rank, y, index) * (0.5 + net.global_rank)


def test_the_first_ranks_constants_count(ranks):
    assert_matches(ranks, 2, case_of(scaled_by_rank))


def writes_through_numpy(net, x, y, index):
    array, loss = x.numpy(), usual(net, x, y, index)
    array *= 2
    return loss


@slow
def test_a_write_through_numpy_reaches_an_earlier_use(ranks):
    doubled = fit(case_of(lambda net, x, *rest: usual(net, 2 * x, *rest)), devices=1)
    assert_close(ranks.run(2, _fit, case_of(writes_through_numpy)), *doubled)


def sums_over(count, net, x, y, index):
    return F.cross_entropy(net(x), y, reduction="sum") / count


@slow
def test_a_divisor_of_a_sum_counts_as_a_size_of_the_replicas_batch(ranks):
    found = ranks.run(2, _fit, case_of(partial(sums_over, 8)), pipeline_parallel_size=1)
    assert_close(found, *fit(case_of(partial(sums_over, 16)), devices=1))


def notes_a_gradient(replicas, net, x, y, index):
    (logits := net(x)).register_hook(lambda gradient: net.note(size=gradient[0].abs() * replicas))
    return F.cross_entropy(logits, y)


@slow
@pytest.mark.parametrize("count", [1, 2])
def test_an_activations_gradient_has_ddps_scale(ranks, count):
    case = case_of(partial(notes_a_gradient, 1))
    first, _ = ranks.run(2, _fit, case, pipeline_parallel_size=1, num_microbatches=count)
    assert_close([first], *fit(case_of(partial(notes_a_gradient, 2)), devices=1))


def with_gradient_penalty(net, x, y, index):
    (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().mean()


def with_a_loss_by_rank(net, x, y, index):
    loss = usual(net, x, y, index)
    return loss.exp() if net.trainer.is_global_zero else loss


def with_a_call_by_rank(net, x, y, index):
    loss = usual(net, x, y, index)
    if net.trainer.is_global_zero and index:
        net.note(sum=net(x[:1]).sum().item())
    return loss


def resizes(net, x, y, index):
    return net(x).detach().resize_(3).sum()


def branches_by_cond(net, x, y, index):
    return torch.ops.higher_order.cond(net(x).sum() > 0, torch.sin, torch.cos, (net(x),)).sum()


def multiplies_wrongly(net, x, y, index):
    net.log("loss", usual(net, x, y, index), on_epoch=True)
    return net(x) @ torch.ones(3, 3)


def looks_up_too_far(net, x, y, index):
    return F.cross_entropy(net(x), y + 100)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (with_gradient_penalty, "inside the forward of one submodule"),
        (with_a_loss_by_rank, "The loss differs between the ranks"),
        (with_a_call_by_rank, "Make the call on every rank"),
        (resizes, "calls `resize_`"),
        pytest.param(branches_by_cond, "outside a unit", marks=slow),
        (multiplies_wrongly, "a and b must have same reduction dim"),
    ],
)
def test_all_ranks_stop_with_the_cause(ranks, step, words):
    assert_stops(ranks, case_of(step), words)


def _notes_of_failure():
    try:
        _fit(case_of(looks_up_too_far), schedule="1f1b")
    except Exception as error:
        return " ".join([*getattr(error, "__notes__", ()), str(error)])


def test_an_error_in_a_deferred_operation_names_its_line(ranks):
    line = looks_up_too_far.__code__.co_firstlineno + 1
    assert all(f"test_differences.py:{line}" in each for each in ranks.run(2, _notes_of_failure))
