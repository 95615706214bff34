"""Runs the tests of this folder within a time limit, and prints what ran on what."""

import importlib.util
import platform
import time
from pathlib import Path

import lightning as L
import pytest
import torch

from tests.gpu.devices import GpuRanks, card_count, is_simulated, why_unavailable
from tests.gpu.models import llama_seconds, step_seconds
from tests.ranks import RankFailure
from tests.trainer.helpers import on_one_device, on_pipeline

# No case starts after this. It leaves time for one that hangs and for the step times, within ten minutes.
SECONDS_FOR_CASES = 240
SECONDS_FOR_TIMING, SECONDS_FOR_LLAMA = 30, 70  # each of their two runs
BILLION = {
    "vocab_size": 32000, "num_hidden_layers": 22, "hidden_size": 2048, "intermediate_size": 5632,
    "num_attention_heads": 32, "num_key_value_heads": 4,
}  # fmt: skip


class Cases:
    """A plugin for pytest."""

    def __init__(self):
        self.deadline = time.monotonic() + SECONDS_FOR_CASES
        self.reports = {}

    def pytest_collection_modifyitems(self, items):
        """If time runs out, it is the long lists of cases that are cut short."""
        items.sort(key=lambda item: (item.get_closest_marker("spare") is not None, item.path.stem == "test_limit"))
        items.sort(key=lambda item: item.path.stem != "test_card")  # which the simulated device can show least of

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        if time.monotonic() > self.deadline:
            pytest.skip("out of time")

    def pytest_runtest_logreport(self, report):
        self.reports.setdefault(report.nodeid.partition("::test_")[2], []).append(report)

    def rows(self):
        for name, reports in self.reports.items():
            noted = dict(reports[-1].user_properties)
            usage = noted.get("gpu_usage") or [(0, "", 0)]
            size, backend, _ = max(usage)
            memory = f"{max(peak for *_, peak in usage) / 2**20:.2f}" if size else ""
            seconds = f"{sum(each.duration for each in reports):.1f}"
            yield (
                name,
                _result(reports),
                f"{size}, {backend}" if size else "",
                memory,
                seconds,
                noted.get("figures", ""),
            )


def _result(reports):
    if any(each.failed for each in reports):
        return "FAILED"
    return next((each.longrepr[2].lower() for each in reports if each.skipped), "passed")


def setting():
    if is_simulated():
        cards = f"{card_count()} simulated on the CPU (no GPU was used)"
    else:
        names = ", ".join(sorted({torch.cuda.get_device_name(index) for index in range(card_count())}))
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        cards = f"{card_count()} x {names}, CUDA {torch.version.cuda or torch.version.hip}, NCCL {nccl}"
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {L.__version__}"
    return f"{versions}, {platform.platform()}\nCards: {cards}"


def step_times():
    """The rows of a table. The simulated device gets a small model, since its times say nothing about a GPU."""
    width, rows, length, steps = (16, 8, 6, 2) if is_simulated() else (1024, 32, 256, 8)
    ranks, size = GpuRanks(card_count()), min(max(card_count(), 2), 2 if is_simulated() else 4)
    arguments = step_seconds, width, rows, length, steps
    runs = {
        1: lambda: on_one_device(ranks, *arguments, time_limit=SECONDS_FOR_TIMING),
        size: lambda: max(on_pipeline(ranks, size, {}, *arguments, time_limit=SECONDS_FOR_TIMING)),
    }
    try:
        for count, run in runs.items():
            label = f"{count} stages over {ranks.hardware(count).backend}" if count > 1 else "one process"
            label = f"GPT of 8 x {width}, {rows} x {length} tokens, {label}"
            try:
                yield label, f"{run() * 1e3:.1f}", f"{ranks.usage[-1][2] / 2**20:.2f}"
            except RankFailure as error:
                print(error)
                yield label, "FAILED", ""
    finally:
        ranks.close()


def host_shares():
    """The rows of a table, for a Llama of 1.1 billion weights on one card, in eight parts either way."""
    if importlib.util.find_spec("transformers") is None:
        return
    sizes, length, steps = ({"num_hidden_layers": 2}, 16, 2) if is_simulated() else (BILLION, 1024, 4)
    ranks, arguments = GpuRanks(1), (llama_seconds, sizes, 8, length, steps)
    runs = {
        "one process, accumulating": lambda: on_one_device(ranks, *arguments, 8, time_limit=SECONDS_FOR_LLAMA),
        "one stage": lambda: on_pipeline(
            ranks, 1, {"num_microbatches": 8}, *arguments, 1, time_limit=SECONDS_FOR_LLAMA
        )[0],
    }
    try:
        for label, run in runs.items():
            label = f"Llama of {sizes['num_hidden_layers']} layers, 8 x {length} tokens, {label}"
            try:
                step, host = run()
                yield label, f"{step * 1e3:.1f}", f"{host * 1e3:.1f}", f"{host / step:.2f}"
            except RankFailure as error:
                print(error)
                yield label, "FAILED", "", ""
    finally:
        ranks.close()


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(arguments):
    if reason := why_unavailable():
        print(f"Nothing was tested: {reason}.")
        return 1
    cases = Cases()
    code = pytest.main([str(Path(__file__).parent), "-m", "", "-q", "--tb=short", *arguments], plugins=[cases])
    times, shares = list(step_times()), list(host_shares())
    print(f"\n{setting()}\n")
    print(table(("Case", "Result", "Ranks", "Peak MiB on a rank", "Seconds", "Figures"), cases.rows()), end="\n\n")
    print(table(("Step", "Milliseconds", "Peak MiB on a rank"), times), end="\n\n")
    print(table(("Step", "Milliseconds", "Of the host", "The host's share"), shares))
    if is_simulated():
        print("\nThese times are the simulator's on the CPU, and say nothing about a GPU.")
    return int(code or any("FAILED" in row for row in times + shares))
