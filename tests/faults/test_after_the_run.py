"""Lightning calls some hooks after the strategy's teardown. An error there stops the job like any other."""

import lightning as L
import pytest
import torch.distributed as dist

from lightning_pipe.comm import PeerFailure
from tests.checkpoint import models


def fail_late(hook, failing):
    def fail(*_, **__):
        if dist.get_rank() == failing:
            raise ValueError("out of cheese")

    trainer = models.trainer(None, [L.pytorch.callbacks.LambdaCallback(**{hook: fail})], max_steps=1)
    everyone = dist.new_group()
    try:
        trainer.fit(models.build(blocks=2), models.loader())
    finally:
        dist.barrier(everyone)  # which the failing rank reaches only if it does not wait for the others
        dist.destroy_process_group(everyone)
    trainer.strategy.barrier()


@pytest.mark.parametrize(("hook", "failing"), [("on_fit_end", 0), ("teardown", 1)])
def test_a_rank_that_raises_waits_for_nobody_and_tells_the_others(ranks, hook, failing):
    errors = ranks.errors(2, fail_late, hook, failing, time_limit=60)
    assert errors[failing] == "ValueError: out of cheese"
    assert errors[1 - failing] == f"{PeerFailure.__name__}: Rank {failing} stopped the job: ValueError: out of cheese"
