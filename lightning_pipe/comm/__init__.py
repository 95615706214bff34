"""The communication layer: process groups, collectives and messages between stages. It works without a Trainer."""

from lightning_pipe.comm.channels import Channels, Message
from lightning_pipe.comm.faults import PeerFailure
from lightning_pipe.comm.group import Group
from lightning_pipe.comm.p2p import PointToPoint
from lightning_pipe.comm.topology import Topology

__all__ = ["Channels", "Group", "Message", "PeerFailure", "PointToPoint", "Topology"]
