"""The cluster that `lightning-pipe plan --global-batch` plans for, read from command-line flags and the config."""

import argparse
from dataclasses import dataclass
from typing import Any

import torch

from lightning_pipe import limits, options
from lightning_pipe.cli.config import Config
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.plan.costs import Machine, machine_of

_USUAL_NODE = 8  # cards
_BANDWIDTHS = {
    "card": "of its own memory",
    "host": "to the host, for offloading",
    "node": "to another card of its node",
    "network": "to another node",
}
CLUSTER_FLAGS = ("cards", "cards_per_node", "card_flops", *(f"{name}_bandwidth" for name in _BANDWIDTHS))


@dataclass(frozen=True)
class Cluster:
    """The GPUs that a layout is planned for: their number, their speeds, and their links in bytes per second."""

    cards: int
    per_node: int
    device: torch.device
    machine: Machine
    node_link: float
    network_link: float

    def link(self, span: int) -> float:
        """The bytes per second between GPUs that communicate in groups of `span` adjacent ranks.

        It is the speed inside a node if no group crosses a node's boundary, and otherwise the network's.
        """
        return self.node_link if self.per_node % span == 0 else self.network_link

    def describe(self) -> str:
        """The cluster's speeds, written as the command-line flags that set them."""
        machine = self.machine
        speeds = machine.memory_bytes, machine.host_bytes, self.node_link, self.network_link
        flags = [f"--{name}-bandwidth {speed / 1e9:g}GB" for name, speed in zip(_BANDWIDTHS, speeds) if speed]
        return " ".join([f"--card-flops {machine.flops:g}", *flags])


def add_cluster_flags(group: Any) -> None:
    group.add_argument("--cards", metavar="N", help="of the whole job; by default the config's devices x num_nodes")
    group.add_argument("--cards-per-node", metavar="N", help=f"by default the config's, or {_USUAL_NODE} with --cards")
    group.add_argument("--card-flops", metavar="N", type=float, help="per second that a card sustains in 16 bits")
    for name, meaning in _BANDWIDTHS.items():
        group.add_argument(f"--{name}-bandwidth", metavar="SIZE", help=f"a card's bytes per second {meaning}")


def read_cluster(arguments: argparse.Namespace, config: Config) -> Cluster:
    device = config.device(arguments.accelerator)
    machine, (cards, per_node) = machine_of(device), _cards(arguments, config)
    if not machine.host_bytes and arguments.host_bandwidth is not None:
        raise PipeConfigError("--host-bandwidth is for a GPU, but the job runs on CPUs. Give --accelerator gpu.")
    defaults = machine.memory_bytes, machine.host_bytes, machine.link_bytes, machine.link_bytes
    card, host, node, network = (_bandwidth(arguments, *each) for each in zip(_BANDWIDTHS, defaults))
    flops = machine.flops
    if arguments.card_flops is not None:
        flops = options.positive("--card-flops", arguments.card_flops, limits.PEAK_FLOPS)
        if flops < 1e6:
            raise PipeConfigError(f"Got --card-flops={flops:g}. Give operations per second, such as 4e14.")
    machine = machine._replace(
        flops=flops, attention_flops=machine.attention_flops * flops / machine.flops, memory_bytes=card,
        host_bytes=host, link_bytes=node if cards == per_node else network,
    )  # fmt: skip
    return Cluster(cards, per_node, device, machine, node, network)


def _bandwidth(arguments: argparse.Namespace, name: str, default: float) -> float:
    if (text := getattr(arguments, f"{name}_bandwidth")) is None:
        return default
    if (speed := options.memory(f"--{name}-bandwidth", text.removesuffix("/s"), limits.BANDWIDTH)) < 1e4:
        raise PipeConfigError(f"Got --{name}-bandwidth={text}, which is in bytes. Give a unit, as in '50GB'.")
    return speed


def _cards(arguments: argparse.Namespace, config: Config) -> tuple[int, int]:
    """The number of cards in all and on each node, from the flags or else the config."""
    if arguments.cards is not None:
        cards = options.count("--cards", arguments.cards, limits.CARDS)
        per_node = min(cards, _USUAL_NODE)
    elif (devices := config.devices()) is not None:
        cards, per_node = devices * config.nodes(), devices
    else:
        raise PipeConfigError("trainer.devices is left to the machine that trains. Set it, or give --cards.")
    if arguments.cards_per_node is not None:
        per_node = min(cards, options.count("--cards-per-node", arguments.cards_per_node, limits.DEVICES))
    if cards % per_node:
        raise PipeConfigError(
            f"{cards} cards do not fill nodes of {per_node}. Give a --cards-per-node that divides them."
        )
    return cards, per_node
