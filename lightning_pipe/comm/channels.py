"""Sends messages to and from the neighbouring pipeline ranks, in order. Tensor shapes need not be declared first."""

import weakref
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from lightning_pipe.comm.codec import Buffer, Encoded, decode, is_bare
from lightning_pipe.comm.lane import MAX_CAPACITY, AnyLane, PendingTransfer, capacity_for
from lightning_pipe.comm.payloads import Incoming, packed
from lightning_pipe.comm.transport import Transport, WatchedSend
from lightning_pipe.errors import PipeError
from lightning_pipe.schedule import Schedule
from lightning_pipe.schedule.transfers import Transfer, early_receives

SPARE_BUFFERS = 2
WATCH_AFTER = 8  # sends in a row with no acknowledgement

# What a message is for: its direction, the stage that receives it, and the microbatch.
MessageKey = tuple[str, int, Hashable]
# The receives that a rank starts before it sends or receives the message with this key.
EarlyReceives = Mapping[MessageKey, Sequence[Transfer]]


class Message(NamedTuple):
    """What travels between stages: a picklable header with no tensors in it, and tensors of any shape and dtype."""

    header: Any
    tensors: Sequence[Tensor]


class Network(Protocol):
    """The one method of a `Topology` that `Channels` uses, which opens connections to the neighbouring ranks."""

    def connect(self, separate_payloads: bool | None = None) -> Transport: ...


class _Sent(NamedTuple):
    """A send under way, with the memory that must outlive it."""

    number: int
    works: list[PendingTransfer]
    buffer: Buffer
    payloads: list[Tensor]


class _Arrived(NamedTuple):
    """A message whose header has been read. Its device tensors may still be on their way."""

    message: Message
    payloads: Incoming | None = None


class _Link:
    """This rank's sends to and receives from one neighbouring pipeline rank.

    Gloo cannot say whether a send has ended, so each message acknowledges those that its sender has read, whose buffers
    are then freed. If the peer sends nothing back, a thread waits for a send now and then instead.
    """

    def __init__(self, transport: Transport, peer: int, lane: AnyLane) -> None:
        self._transport, self._peer, self._lane = transport, peer, lane
        self._sent = self._read = self._unanswered = 0
        self.counter = transport.counters[peer]
        self._spare: deque[Buffer] = deque(maxlen=SPARE_BUFFERS)
        self._watched: tuple[int, WatchedSend] | None = None
        self.in_flight: deque[_Sent] = deque()
        lane.listen()

    def send(self, key: MessageKey, header: Any, tensors: list[Tensor], are_bare: bool) -> None:
        transport = self._transport
        if self._watched is not None and self._watched[1].done():
            # The peer listens for a frame only after it has posted the payload receives of the one before.
            self.retire(self._watched[0] - 1)
            self._watched = None
        apart = {id(t) for t in tensors if t.device == transport.device} if transport.separate_payloads else ()
        label = self._read, key, header
        encoded = Encoded(label, apart, tensors) if are_bare else Encoded((label, tensors), apart)
        buffer = self._buffer(encoded.size)
        encoded.write(buffer)
        self.counter.count_send()
        payloads = packed(encoded.payloads) if encoded.payloads else []
        # The frame goes first: a sync after a launch waits for the peer, who learns of the payload from the frame.
        works = self._lane.send(buffer, encoded.size)
        if payloads:
            works = [transport.send_payload(data, self._peer) for data in payloads] + works
        self._sent += 1
        if not works:
            self._keep(buffer)
            return
        self._unanswered += 1
        if self._unanswered >= WATCH_AFTER and self._watched is None:
            works[-1] = watched = transport.watch(works[-1])
            self._watched, self._unanswered = (self._sent, watched), 0
        self.in_flight.append(_Sent(self._sent, works, buffer, payloads))

    def read(self, awaited: MessageKey) -> tuple[MessageKey, _Arrived]:
        """Wait for the neighbour's next message, start receiving its GPU tensors, and return its key and the message.

        It may not be the `awaited` one, whose key only serves to word the report of a deadlock.
        """
        frame = self.counter.read(self._lane.receive, (_describe_receive, awaited))
        transport = self._transport
        payloads = Incoming(transport, self._peer) if transport.separate_payloads else None
        allocate = None if payloads is None else payloads.allocate
        (acknowledged, key, header), tensors = decode(frame, transport.device, allocate)
        if payloads is not None:
            payloads.receive_small()
        self._lane.listen()
        self._read += 1
        self._unanswered = 0
        if self.in_flight:
            self.retire(acknowledged)
        return key, _Arrived(Message(header, tensors), payloads)

    def retire(self, number: int | None = None) -> None:
        """Wait until the first `number` messages to this neighbour, or all, have been sent, and free their buffers."""
        while self.in_flight and (number is None or self.in_flight[0].number <= number):
            sent = self.in_flight.popleft()
            for work in sent.works:
                work.wait()
            self._keep(sent.buffer)

    def _keep(self, buffer: Buffer) -> None:
        if buffer.capacity <= MAX_CAPACITY:
            self._spare.append(buffer)

    def _buffer(self, size: int) -> Buffer:
        if self._spare:
            buffer = self._spare.pop()
            if size <= buffer.capacity <= 8 * capacity_for(size):
                return buffer
        return Buffer(capacity_for(size))


class Channels:
    """Sends and receives messages between this rank and the previous and next pipeline ranks, or itself.

    Building it is collective over all ranks; `topology.channels` is ready-made. `separate_payloads` says whether device
    tensors get transfers of their own, apart from the header. By default they do, except on gloo.
    """

    def __init__(self, topology: Network, separate_payloads: bool | None = None) -> None:
        self._transport = transport = topology.connect(separate_payloads)
        self.rank, self.size = transport.rank, len(transport.ranks)
        self._links = {peer: _Link(transport, peer, lane) for peer, lane in transport.lanes.items()}
        self._parked: dict[tuple[int, MessageKey], deque[_Arrived]] = {}
        self._early: dict[int, EarlyReceives] = {}  # by the id of a schedule, which is slow to hash

    @property
    def in_flight(self) -> int:
        """The number of sends that are not yet known to have ended, so that their buffers are still held."""
        return sum(len(link.in_flight) for link in self._links.values())

    def send(self, peer: int, key: MessageKey, message: Message) -> None:
        """Start sending a message to a pipeline rank, without waiting. `key` is (direction, stage, microbatch)."""
        self._transport.faults.check()
        is_plain = peer != self.rank and all(map(is_bare, message.tensors))
        tensors = list(message.tensors) if is_plain else [tensor.detach() for tensor in message.tensors]
        if peer == self.rank:
            self._park(peer, key, _Arrived(Message(message.header, tensors)))
            return
        link = self._links[peer]
        try:
            link.send(key, message.header, tensors, is_plain or all(map(is_bare, tensors)))
        except Exception as error:
            raise self._failure(error, f"the send of {_describe(key)} to", peer) from error

    def receive(self, peer: int, key: MessageKey) -> Message:
        """Wait for the message from a pipeline rank that has this `key`: (direction, stage, microbatch).

        Messages with other keys that arrive first are kept until they are asked for.
        """
        self._transport.faults.check()
        arrived = self._unpark(peer, key)
        if arrived is None and peer == self.rank:
            raise PipeError(f"This rank waits for {_describe(key)} from itself, but has not sent it. Send it first.")
        try:
            while arrived is None:
                found, arrived = self._links[peer].read(key)
                if found != key:
                    self._park(peer, found, arrived)
                    arrived = None
            if arrived.payloads is not None:
                arrived.payloads.claim()
        except Exception as error:
            raise self._failure(error, f"{_describe(key)} from", peer) from error
        return arrived.message

    def start_receiving(self, peer: int, key: MessageKey) -> None:
        """Wait for the header of the message from `peer` with this `key`, and launch the receives of its GPU tensors.

        `key` is (direction, stage, microbatch). The message is kept until `receive` asks for it.
        """
        self._transport.faults.check()
        try:
            while (peer, key) not in self._parked:
                self._park(peer, *self._links[peer].read(key))
        except Exception as error:
            raise self._failure(error, f"{_describe(key)} from", peer) from error

    def early_receives(self, schedule: Schedule) -> EarlyReceives:
        """For each message of a schedule, the receives that this rank must launch before it sends or receives that one.

        Otherwise a `torch.cuda.synchronize()` could wait for ever for a send whose peer has not launched its receive.
        """
        if not self._transport.separate_payloads or self.rank >= len(schedule.actions):
            return {}
        if id(schedule) not in self._early:
            own = early_receives(schedule)[self.rank]
            self._early[id(schedule)] = {transfer.key: early for transfer, early in own.items()}
            weakref.finalize(schedule, self._early.pop, id(schedule))
        return self._early[id(schedule)]

    def flush(self) -> None:
        """Wait until all of this rank's sends have ended. It blocks until the peers receive them."""
        self._transport.faults.check()
        for peer, link in self._links.items():
            try:
                link.counter.flush(link.retire, "its messages to be read by")
            except Exception as error:
                raise self._failure(error, "its messages to be read by", peer) from error

    def _park(self, peer: int, key: MessageKey, arrived: _Arrived) -> None:
        self._parked.setdefault((peer, key), deque()).append(arrived)

    def _unpark(self, peer: int, key: MessageKey) -> _Arrived | None:
        queue = self._parked.get((peer, key))
        if queue is None:
            return None
        if len(queue) == 1:
            del self._parked[peer, key]
        return queue.popleft()

    def _failure(self, error: Exception, what: str, peer: int) -> PipeError:
        return self._transport.faults.failure(error, what, [self._transport.ranks[peer]])


def _describe_receive(key: MessageKey) -> str:
    return f"{_describe(key)} from"


def _describe(key: MessageKey) -> str:
    direction, stage, microbatch = key
    return f"the {direction} message of microbatch {microbatch} for stage {stage}"
