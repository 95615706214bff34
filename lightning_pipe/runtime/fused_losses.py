"""Finds whether a step's fused loss kernels sum or average their rows, so that the replicas' losses can be weighted."""

from torch import Tensor

from lightning_pipe.capture.capture import compute, is_computable
from lightning_pipe.compat import internals
from lightning_pipe.graph.evaluate import counted_labels
from lightning_pipe.graph.ir import CountedMean, Node
from lightning_pipe.graph.rules import Partial
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.runtime.session import Session


class FusedLosses:
    """Finds whether a step's fused losses are sums or means over rows, so that replicas' losses can be weighted."""

    def __init__(self, pipeline: Pipeline, session: Session) -> None:
        self._pipeline, self._session, self._capture = pipeline, session, session.capture
        self._reductions: dict[Node, Partial | CountedMean | None] = {}

    def test_new(self) -> None:
        """Test each fused loss that the step has called since the last test: is it a sum or a mean? Collective."""
        calls = (node for node in self._capture.recorder.nodes if node.call is not None and node.form.trace is None)
        scalars = (node for node in calls if node.outs and not node.outs[0].spec.shape)
        if losses := [node for node in scalars if node not in self._reductions]:
            with self._capture.suspended():
                self._session.synchronize()
                self._pipeline.close_store()
                self._reductions |= {
                    node: (self._pipeline.row_analysis.reduction(node) or (None, None))[1] for node in losses
                }

    def reduction_of(self, loss: Tensor) -> Partial | Tensor | None:
        """How a fused loss reduces its rows: `Partial.SUM`, `Partial.MEAN`, or for a mean over labels, their count.

        None if `loss` is not the result of a fused loss whose reduction a trial has found.
        """
        with internals.without_overrides():
            value = self._capture.recorder.value(loss)
        while (node := value.node) is not None and node.form.name in ("clone", "alias"):
            value = node.ins[0]
        if node is None or value is not node.outs[0]:
            return None
        if not isinstance(found := self._reductions.get(node), CountedMean):
            return found
        if not is_computable(labels := node.ins[found.slot]):
            return None
        with self._capture.suspended():
            return counted_labels(compute([labels])[0], found).sum()
