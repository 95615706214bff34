"""Print a Markdown table of simulated bubbles and peak memory, for pipelines larger than the machine at hand.

    python examples/benchmarks/simulated.py [--ranks 8 16 32 64] [--microbatches-per-rank 4] [--transfer 0.05]

Nothing is measured. The model is a row of equal units, whose forward, input gradient and weight gradient take
equally long. Memory is the fullest rank's activations, relative to 1f1b.
"""

import argparse

from lightning_pipe import PipeError
from lightning_pipe.schedule import StageCost, build_schedule, plan_layout, simulate, stage_costs
from lightning_pipe.schedule.costs import SPLIT_SURCHARGE

COLUMNS = {
    "`1f1b`": ("1f1b", 1.0),
    "`gpipe`": ("gpipe", 1.0),
    "`interleaved`": ("interleaved", 1.0),
    "`zbv`": ("zbv", 1.0),
    "`auto`": ("auto", 1.0),
    "`auto`, half the memory": ("auto", 0.5),
}


def timeline(units, ranks, microbatches, name, memory):
    layout = plan_layout(units, ranks, microbatches, name, activation_memory=memory)
    costs = stage_costs(units, layout.cuts)
    schedule = build_schedule(layout.schedule, layout.placement, microbatches, costs, memory)
    return simulate(schedule, costs, split_surcharge=SPLIT_SURCHARGE)


def row(ranks, args):
    units = [StageCost(transfer=args.transfer)] * (ranks * args.units_per_rank)
    microbatches = ranks * args.microbatches_per_rank
    timelines = [timeline(units, ranks, microbatches, *column) for column in COLUMNS.values()]
    time, memory = timelines[0].makespan, max(timelines[0].peak_memory)
    cells = [
        f"{each.bubble:.1%} / {each.makespan / time:.2f} / {max(each.peak_memory) / memory:.2f}" for each in timelines
    ]
    return f"| {ranks} | {microbatches} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--microbatches-per-rank", type=int, default=4)
    parser.add_argument("--units-per-rank", type=int, default=2)
    parser.add_argument("--transfer", type=float, default=0.05, help="a transfer's time over a unit's forward time")
    args = parser.parse_args()
    print(
        f"Simulated, not measured: {args.units_per_rank} equal units per rank, transfers at {args.transfer:g} of a "
        f"unit's forward, split backwards {SPLIT_SURCHARGE:.0%} dearer.\n"
        "Each cell is bubble / step time / peak activations, the last two relative to `1f1b`.\n"
    )
    print(f"| Ranks | Microbatches | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    try:
        for ranks in args.ranks:
            print(row(ranks, args), flush=True)
    except PipeError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
