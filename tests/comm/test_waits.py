import random

import pytest

from lightning_pipe.comm.waits import WaitReport, stuck_ranks


def random_programs(source, size):
    """Each rank's sends and reads, cut from one order of all messages, so that they cannot deadlock."""
    programs = [[] for _ in range(size)]
    for _ in range(30):
        sender, receiver = source.sample(range(size), 2)
        programs[sender].append(("send", f"{sender}>{receiver}"))
        programs[receiver].append(("read", f"{sender}>{receiver}"))
    return programs


def play(source, programs):
    """Yield the latest reports, some of them long out of date, after each move. Ends when no rank can move."""
    size, reports = len(programs), {}
    sent = [{f"{rank}>{peer}": 0 for peer in range(size)} for rank in range(size)]
    read = {name: 0 for counts in sent for name in counts}

    def can_move(rank):
        kind, name = programs[rank][0]
        return kind == "send" or sent[int(name[0])][name] > read[name]

    while True:
        movers = [rank for rank in range(size) if programs[rank] and can_move(rank)]
        for rank in range(size):
            if programs[rank] and programs[rank][0][0] == "read" and (not movers or source.random() < 0.3):
                name = programs[rank][0][1]
                reports[rank] = WaitReport(rank, name, read[name] + 1, dict(sent[rank]), "", "", "")
        yield reports
        if not movers:
            return
        kind, name = programs[rank := source.choice(movers)].pop(0)
        (sent[rank] if kind == "send" else read)[name] += 1


@pytest.mark.parametrize("size", [2, 3, 6])
def test_old_reports_never_make_a_cycle_and_a_real_one_is_always_found(size):
    source = random.Random(size)
    for _ in range(20):
        programs = random_programs(source, size)
        assert not any(stuck_ranks(reports) for reports in play(source, programs))
        assert not any(programs)

        programs = random_programs(source, size)
        for rank, peer in ((0, 1), (1, 0)):
            programs[rank].append(("read", f"{peer}>{rank}"))
        *_, reports = play(source, programs)
        assert stuck_ranks(reports) == [0, 1]
