"""Searches for a fast order of each rank's actions within a memory limit, as zero-bubble schedules need.

It starts from a periodic order that fits the limit (``seeds``). Ranks then fill their idle time with whatever is ready
(``greedy``), actions are packed towards either end in turn (``justify``), and split backwards that gained nothing are
made whole again (``fuse``).
"""

from lightning_pipe.schedule.search.driver import search_effort, search_orders

__all__ = ["search_effort", "search_orders"]
