"""Schedules as data: action lists, their builders, a simulator and a planner. Pure Python, no torch."""

from lightning_pipe.schedule.actions import Action, Kind, Schedule
from lightning_pipe.schedule.build import SCHEDULES, build_schedule, forward_only, one_at_a_time, schedule_name
from lightning_pipe.schedule.costs import StageCost, stage_costs
from lightning_pipe.schedule.cuts import balanced_cuts
from lightning_pipe.schedule.draw import draw_svg, draw_text
from lightning_pipe.schedule.layouts import Layout
from lightning_pipe.schedule.planner import plan_layout
from lightning_pipe.schedule.simulator import TimedAction, Timeline, simulate

__all__ = [
    "SCHEDULES",
    "Action",
    "Kind",
    "Layout",
    "Schedule",
    "StageCost",
    "TimedAction",
    "Timeline",
    "balanced_cuts",
    "build_schedule",
    "draw_svg",
    "draw_text",
    "forward_only",
    "one_at_a_time",
    "plan_layout",
    "schedule_name",
    "simulate",
    "stage_costs",
]
