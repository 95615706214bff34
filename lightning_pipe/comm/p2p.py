"""Sends and receives between consecutive stages."""

from collections.abc import Sequence
from itertools import pairwise

from lightning_pipe.comm.channels import Channels, EarlyReceives, Message, MessageKey
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule import Schedule

StagePass = tuple[int, int]  # one of the caller's stages, and a microbatch


class PointToPoint:
    """Moves messages between consecutive stages. `placement[stage]` is the pipeline rank that runs the stage.

    A method's `stage` is the caller's own, not the peer's. Sends never wait, so a combined call such as
    `send_forward_recv_backward` is just a send and then a receive, and the peer need not use a combined call.
    """

    def __init__(self, channels: Channels, placement: Sequence[int]) -> None:
        self.channels, self.placement = channels, tuple(placement)
        self._early: EarlyReceives = {}
        size = channels.size
        if not all(0 <= rank < size for rank in self.placement):
            raise PipeConfigError(f"The placement {self.placement} must name pipeline ranks from 0 to {size - 1}.")
        for stage, (rank, following) in enumerate(pairwise(self.placement)):
            if (following - rank) % size not in (0, 1, size - 1):
                raise PipeConfigError(
                    f"Stages {stage} and {stage + 1} are on pipeline ranks {rank} and {following}, which are not "
                    "neighbours. Add a stage on each rank between them."
                )

    def follow(self, schedule: Schedule) -> None:
        """Announce the schedule that the next sends and receives follow. Every rank must give the same one.

        Some receives are then launched early, so that a `torch.cuda.synchronize()` between calls cannot deadlock.
        """
        if schedule.placement != self.placement:
            raise PipeConfigError(
                f"The schedule has the placement {schedule.placement}, not {self.placement}. Build it for this one."
            )
        self._early = self.channels.early_receives(schedule)

    def send_forward(self, message: Message, stage: int, microbatch: int) -> None:
        """Start sending a message from the caller's `stage` to the next one. Does nothing on the last stage."""
        if (peer := self._peer(stage, 1)) is not None:
            self._send(peer, ("forward", stage + 1, microbatch), message)

    def recv_forward(self, stage: int, microbatch: int) -> Message | None:
        """Wait for the message that the previous stage sends to the caller's `stage`. None on the first stage."""
        peer = self._peer(stage, -1)
        return None if peer is None else self._receive(peer, ("forward", stage, microbatch))

    def send_backward(self, message: Message, stage: int, microbatch: int) -> None:
        """Start sending a message from the caller's `stage` to the previous one. Does nothing on the first stage."""
        if (peer := self._peer(stage, -1)) is not None:
            self._send(peer, ("backward", stage - 1, microbatch), message)

    def recv_backward(self, stage: int, microbatch: int) -> Message | None:
        """Wait for the message that the next stage sends back to the caller's `stage`. None on the last stage."""
        peer = self._peer(stage, 1)
        return None if peer is None else self._receive(peer, ("backward", stage, microbatch))

    def send_forward_recv_backward(self, message: Message, send: StagePass, recv: StagePass) -> Message | None:
        self.send_forward(message, *send)
        return self.recv_backward(*recv)

    def send_backward_recv_forward(self, message: Message, send: StagePass, recv: StagePass) -> Message | None:
        self.send_backward(message, *send)
        return self.recv_forward(*recv)

    def send_forward_recv_forward(self, message: Message, send: StagePass, recv: StagePass) -> Message | None:
        self.send_forward(message, *send)
        return self.recv_forward(*recv)

    def send_backward_recv_backward(self, message: Message, send: StagePass, recv: StagePass) -> Message | None:
        self.send_backward(message, *send)
        return self.recv_backward(*recv)

    def send_forward_backward_recv_forward_backward(
        self,
        forward: Message,
        backward: Message,
        *,
        send_forward: StagePass,
        send_backward: StagePass,
        recv_forward: StagePass,
        recv_backward: StagePass,
    ) -> tuple[Message | None, Message | None]:
        """Send `forward` to the next stage and `backward` to the previous one, then receive from the previous and next.

        Each keyword gives the caller's own (stage, microbatch) for that transfer. Returns the two received messages.
        """
        self.send_forward(forward, *send_forward)
        self.send_backward(backward, *send_backward)
        return self.recv_forward(*recv_forward), self.recv_backward(*recv_backward)

    def flush(self) -> None:
        """Wait for outstanding sends. Call it after this rank's last receive of a batch."""
        self.channels.flush()

    def _send(self, peer: int, key: MessageKey, message: Message) -> None:
        for early in self._early.get(key, ()):
            self.channels.start_receiving(early.sender, early.key)
        self.channels.send(peer, key, message)

    def _receive(self, peer: int, key: MessageKey) -> Message:
        for early in self._early.get(key, ()):
            self.channels.start_receiving(early.sender, early.key)
        return self.channels.receive(peer, key)

    def _peer(self, stage: int, step: int) -> int | None:
        placement = self.placement
        if not 0 <= stage < len(placement) or placement[stage] != self.channels.rank:
            raise PipeConfigError(
                f"Stage {stage} is not on pipeline rank {self.channels.rank} in the placement {placement}. "
                "Pass the caller's own stage, not the peer's."
            )
        return placement[stage + step] if 0 <= stage + step < len(placement) else None
