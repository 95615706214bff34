"""Finds a fast order within a memory limit, for any placement and any costs.

A regular pattern that fits the limit is the seed (``seeds``). Ranks then fill its idle time with whatever is ready
(``greedy``), actions are packed towards either end in turn (``justify``), and split backwards that gained nothing are
made whole again (``fuse``).
"""

from lightning_pipe.schedule.search.driver import search_effort, search_orders

__all__ = ["search_effort", "search_orders"]
