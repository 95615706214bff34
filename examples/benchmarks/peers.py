"""Time pipeline-parallel engines on one Linux machine: on CPUs (gloo, one thread per rank) or on GPUs (NCCL).

    python examples/benchmarks/peers.py --peer single pipe torch:1F1B@6,4 deepspeed --workload gpt --calm-gloo
    python examples/benchmarks/peers.py --peer single pipe:zbv torch:ZBVZeroBubble --workload gpt --device cuda

`--device cuda` needs a GPU for each rank. That path has not yet been run on a GPU.
DeepSpeed is needed only for the peer `deepspeed`.

`pipe` is lightning_pipe under a real Trainer, with its defaults or with the named schedule.
`pipe:bare` chooses the number of microbatches too. With `--chatty`, the step reads its loss and an accuracy.
`pipe:sliced` runs the head in slices of 2 MiB, as a tight memory limit would.
With `--accumulate N` its loader gives each step's rows as N batches, under `accumulate_grad_batches=N`.
`fsdp` is FSDP2, with each rank taking its share of the microbatches.
`@6,4` sets the number of layers in each stage of torch or DeepSpeed, and `=gpt_masked` gives a peer another workload.

Several peers are all kept alive and take turns (A B A B), so that background load hits them alike. Prints one JSON
line per peer, with the first peer's step time over its own. With `single` among them, each line also has its ratios
to the limit (single / pp), in time and in CPU time, and its loss error.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from itertools import accumulate
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from workloads import WORKLOADS

TIMEOUT_SECONDS = 180
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
QUIET_TRAINER = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary", "use_distributed_sampler"), False
)
SLICE_BYTES = 2 << 20
PLACEMENTS = {
    "GPipe": lambda rank, pp: [rank],
    "1F1B": lambda rank, pp: [rank],
    "Interleaved1F1B": lambda rank, pp: [rank, rank + pp],
    "InterleavedZeroBubble": lambda rank, pp: [rank, rank + pp],
    "ZBVZeroBubble": lambda rank, pp: [rank, 2 * pp - 1 - rank],
    "DualPipeV": lambda rank, pp: [rank, 2 * pp - 1 - rank],
}


# Each build_* returns (step, split); step(inputs, targets) gives the mean loss, or None off the last stage.


def build_single(workload, microbatches, device):
    model = nn.Sequential(*workload.layers()).to(device)
    optimizer = workload.optimizer(model.parameters())

    def step(inputs, targets):
        losses = []
        for x, y in zip(inputs.chunk(microbatches), targets.chunk(microbatches)):
            loss = workload.loss_fn(model(x), y) / microbatches
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).sum().item()

    return step, [len(model)]


def build_torch(workload, microbatches, device, name, split):
    from torch.distributed import pipelining

    rank, pp = dist.get_rank(), dist.get_world_size()
    owned = PLACEMENTS[name](rank, pp)
    count = pp * len(owned)
    base, extra = divmod(len(workload.factories), count)
    split = split or [base + (index < extra) for index in range(count)]
    if len(split) != count:
        raise ValueError(f"{name} on {pp} ranks has {count} stages, but the split is {split}")
    bounds = [0, *accumulate(split)]
    modules = [nn.Sequential(*workload.layers(bounds[index], bounds[index + 1])).to(device) for index in owned]
    stages = [pipelining.PipelineStage(m, index, count, device) for m, index in zip(modules, owned)]
    schedule_class = getattr(pipelining, f"Schedule{name}")
    schedule = schedule_class(stages if len(stages) > 1 else stages[0], microbatches, loss_fn=workload.loss_fn)
    optimizer = workload.optimizer(nn.ModuleList(modules).parameters())

    def step(inputs, targets):
        losses = []
        args = [inputs] if 0 in owned else []
        kwargs = {"target": targets, "losses": losses} if count - 1 in owned else {}
        schedule.step(*args, **kwargs, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean().item() if losses else None

    return step, split


def build_fsdp(workload, microbatches, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    rank, size = dist.get_rank(), dist.get_world_size()
    model, mesh = nn.Sequential(*workload.layers()).to(device), init_device_mesh(device.type, (size,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = workload.optimizer(model.parameters())

    def step(inputs, targets):
        total = torch.zeros((), device=device)
        for x, y in list(zip(inputs.chunk(microbatches), targets.chunk(microbatches)))[rank::size]:
            loss = workload.loss_fn(model(x), y) * size / microbatches
            loss.backward()
            total += loss.detach() / size
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        return total.item()

    return step, None


def build_deepspeed(workload, microbatches, split):
    import deepspeed
    from deepspeed.pipe import PipelineModule

    class ManualSplit(PipelineModule):  # DeepSpeed has no argument for explicit stage boundaries.
        def _partition_layers(self, method):
            self.parts = [0, *accumulate(split)]
            self._set_bounds(start=self.parts[self.stage_id], stop=self.parts[self.stage_id + 1])

    # Skip compiling the shared-memory all-reduce, which a pipeline without data parallelism never needs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend())
    module = (ManualSplit if split else PipelineModule)(
        workload.layers(), num_stages=dist.get_world_size(), loss_fn=workload.loss_fn, partition_method="parameters"
    )
    config = {
        "train_micro_batch_size_per_gpu": len(workload.batch(0)[0]) // microbatches,
        "gradient_accumulation_steps": microbatches,
        "gradient_clipping": 0.0,
    }
    engine, *_ = deepspeed.initialize(model=module, optimizer=workload.optimizer(module.parameters()), config=config)

    def step(inputs, targets):
        return engine.train_batch(zip(inputs.chunk(microbatches), targets.chunk(microbatches))).item()

    return step, [int(stop - start) for start, stop in zip(module.parts, module.parts[1:])]


def serve_trainer(schedule, workload, device, args, parent):
    """The Trainer owns its loop, so a callback waits for the parent before each step and reports after it."""
    import lightning as L

    from lightning_pipe import PipeStrategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*workload.layers())

        def training_step(self, batch, batch_idx):
            outputs = self.layers(batch[0])
            loss = workload.loss_fn(outputs, batch[1])
            if args.chatty:
                self.figures = loss.item(), (outputs.argmax(-1) == 0).float().mean().item()
            if args.logged:
                self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return workload.optimizer(self.parameters())

    class Turns(L.Callback):
        def on_train_start(self, trainer, module):
            report_ready(None, device, args, parent)

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx % args.accumulate == 0:
                parent.recv()
                self.clocks, self.losses = start_clocks(device), []

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.losses.append(outputs["loss"])  # reading it now would run the window's batches one by one
            if (batch_idx + 1) % args.accumulate == 0:
                report_step(self.clocks, sum(each.item() for each in self.losses), device, parent)

    # One batch more than is timed, so that the ranks are still waiting when the parent ends them.
    steps = [workload.batch(step) for step in range(args.warmup + args.steps + 1)]
    batches = [part for x, y in steps for part in zip(x.chunk(args.accumulate), y.chunk(args.accumulate))]
    count = args.microbatches // args.accumulate
    settings = {} if schedule == "bare" else {"num_microbatches": count, "schedule": schedule or "auto"}
    if schedule == "sliced":  # as under a tight limit, without its other effects on the plan
        settings["schedule"] = "auto"
        mock.patch("lightning_pipe.runtime.tuning.Tuning._slice_sizes", return_value=[SLICE_BYTES]).start()
    logging = {"logger": L.pytorch.loggers.CSVLogger(args.folder), "enable_progress_bar": True}
    trainer = L.Trainer(
        strategy=PipeStrategy(**settings),
        accelerator=device.type, devices=args.pp, max_epochs=1, accumulate_grad_batches=args.accumulate,
        callbacks=[Turns()], **QUIET_TRAINER | (logging if args.logged else {}),
    )  # fmt: skip
    if args.over_gloo:  # as if no other rank were on this machine
        mock.patch("lightning_pipe.comm.local._call", return_value=None).start()
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))


def build(peer, workload, microbatches, device):
    name, _, sizes = peer.partition("@")
    split = [int(size) for size in sizes.split(",")] if sizes else None
    if split and sum(split) != len(workload.factories):
        raise ValueError(f"the split {split} does not add up to {len(workload.factories)} layers")
    if name == "single":
        return build_single(workload, microbatches, device)
    if name == "fsdp":
        return build_fsdp(workload, microbatches, device)
    if name == "deepspeed":
        return build_deepspeed(workload, microbatches, split)
    return build_torch(workload, microbatches, device, name.removeprefix("torch:"), split)


def status_mb(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith(field))


def memory_mb(device, peak):
    """What torch has allocated on a GPU, or else the resident memory of the process."""
    if device.type == "cuda":
        return (torch.cuda.max_memory_allocated if peak else torch.cuda.memory_allocated)(device) / 2**20
    return status_mb("VmHWM" if peak else "VmRSS")


def machine_cpu_seconds():
    """CPU time used on the whole machine so far, with the time that the hypervisor took away."""
    with open("/proc/stat") as stat:
        user, nice, system, *_, steal = map(int, stat.readline().split()[1:9])
    return (user + nice + system + steal) / os.sysconf("SC_CLK_TCK")


def calm_gloo():
    """Stop gloo's socket thread from preempting the rank, which on few cores stalls it for milliseconds."""
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/comm") as name:
            if name.read().strip() == "gloo_tcp_loop":
                os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))


def report_ready(split, device, args, parent):
    if args.calm_gloo:
        calm_gloo()
    parent.send({"split": split, "memory": round(memory_mb(device, peak=False))})


def wait_for(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def start_clocks(device):
    dist.barrier()
    wait_for(device)
    return time.monotonic(), time.process_time()


def report_step(clocks, loss, device, parent):
    wait_for(device)
    end, cpu = time.monotonic(), time.process_time() - clocks[1]
    memory = round(memory_mb(device, peak=True))
    parent.send({"start": clocks[0], "end": end, "cpu": cpu, "loss": loss, "memory": memory})


def join(rank, world, store, device_type):
    """Make this process a rank of a new job, and return its device."""
    os.dup2(2, 1)  # Engines chatter on stdout, which is kept for the results.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_SIZE=str(world))
    torch.set_num_threads(1)
    device, backend = (torch.device("cuda", rank), "nccl") if device_type == "cuda" else (torch.device("cpu"), "gloo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend, init_method=f"file://{store}", rank=rank, world_size=world, timeout=timedelta(seconds=TIMEOUT_SECONDS)
    )
    return device


def serve(peer, rank, world, store, args, parent):
    """One rank: build the engine, then run each step that the parent asks for."""
    peer, _, other = peer.partition("=")
    device, workload = join(rank, world, store, args.device), WORKLOADS[other or args.workload]
    if peer.startswith("pipe"):
        return serve_trainer(peer.partition(":")[2], workload, device, args, parent)
    step, split = build(peer, workload, args.microbatches, device)
    report_ready(split, device, args, parent)
    while True:  # until the parent ends this process
        batch = [tensor.to(device) for tensor in workload.batch(parent.recv())]
        clocks = start_clocks(device)
        report_step(clocks, step(*batch), device, parent)


class Contestant:
    """The ranks of one peer, idle between steps."""

    def __init__(self, peer, args, context, store):
        self.peer, self.processes, self.pipes, self.history, self.background = peer, [], [], [], []
        world = 1 if peer.startswith("single") else args.pp
        for rank in range(world):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(peer, rank, world, store, args, theirs), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def collect(self):
        replies = {}
        while pending := [pipe for pipe in self.pipes if pipe not in replies]:
            ready = wait(pending, TIMEOUT_SECONDS)
            if not ready:
                raise SystemExit(f"{self.peer}: no answer in {TIMEOUT_SECONDS} s")
            try:
                replies.update({pipe: pipe.recv() for pipe in ready})
            except (EOFError, ConnectionError):
                raise SystemExit(f"{self.peer}: a rank died") from None
        return [replies[pipe] for pipe in self.pipes]

    def turn(self, steps):
        """Run some steps, and note how many cores other jobs used meanwhile."""
        start, cpu_start = time.monotonic(), machine_cpu_seconds()
        for _ in range(steps):
            for pipe in self.pipes:
                pipe.send(len(self.history))
            self.history.append(self.collect())
        ours = sum(rank["cpu"] for ranks in self.history[-steps:] for rank in ranks)
        others = (machine_cpu_seconds() - cpu_start - ours) / (time.monotonic() - start)
        self.background += [round(max(others, 0), 2)] * steps

    def seconds(self):
        return [max(r["end"] for r in ranks) - min(r["start"] for r in ranks) for ranks in self.history]

    def losses(self):
        return [next(r["loss"] for r in ranks if r["loss"] is not None) for ranks in self.history]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def summarize(contestant, built, first, single, args):
    seconds = contestant.seconds()[args.warmup :]
    by_rank = list(zip(*contestant.history[args.warmup :]))
    result = {
        "peer": contestant.peer,
        "workload": contestant.peer.partition("=")[2] or args.workload,
        "device": args.device,
        "pp": len(built),
        "microbatches": args.microbatches,
        "split": built[0]["split"],
        "median_step_s": round(statistics.median(seconds), 6),
        "first_over_this": round(statistics.median(first.seconds()[args.warmup :]) / statistics.median(seconds), 3),
        "min_step_s": round(min(seconds), 6),
        "final_loss": contestant.losses()[-1],
        "peak_memory_mb": [steps[-1]["memory"] for steps in by_rank],
        "built_memory_mb": [rank["memory"] for rank in built],
        "median_cpu_s": [round(statistics.median(s["cpu"] for s in steps), 6) for steps in by_rank],
        "step_s": [round(value, 5) for value in seconds],
        "background_cores": contestant.background[args.warmup :],
    }
    if single and contestant is not single:
        limit = [value / args.pp for value in single.seconds()[args.warmup :]]
        result["median_over_limit"] = round(statistics.median(seconds) / statistics.median(limit), 3)
        result["min_over_limit"] = round(min(seconds) / min(limit), 3)
        cpu_limit = statistics.median(ranks[0]["cpu"] for ranks in single.history[args.warmup :]) / args.pp
        result["cpu_over_limit"] = [round(value / cpu_limit, 3) for value in result["median_cpu_s"]]
        result["max_loss_error"] = max(abs(a - b) for a, b in zip(contestant.losses(), single.losses()))
    return result


def check_devices(parser, args):
    if args.device == "cuda" and torch.cuda.device_count() < args.pp:
        parser.error(f"--device cuda needs {args.pp} GPUs, but there are {torch.cuda.device_count()}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    peers = f"single, pipe[:SCHEDULE], fsdp, deepspeed or torch:{'|'.join(PLACEMENTS)}"
    parser.add_argument("--peer", nargs="+", required=True, help=peers)
    parser.add_argument("--workload", choices=WORKLOADS, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--pp", type=int, default=2, help="ranks in the pipeline")
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--accumulate", type=int, default=1, help="loader batches per step, for pipe")
    parser.add_argument("--chatty", action="store_true", help="pipe's step reads its loss and an accuracy")
    parser.add_argument("--logged", action="store_true", help="pipe logs its loss, with a progress bar and a logger")
    parser.add_argument("--steps", type=int, default=10, help="timed steps per peer")
    parser.add_argument("--warmup", type=int, default=2, help="untimed steps before them")
    parser.add_argument("--burst", type=int, default=1, help="steps a peer runs in one turn")
    parser.add_argument("--calm-gloo", action="store_true", help="run gloo's socket thread as SCHED_BATCH")
    parser.add_argument("--over-gloo", action="store_true", help="send pipe's messages as between machines")
    args = parser.parse_args()
    if min(args.pp, args.microbatches, args.accumulate, args.steps, args.burst) < 1 or args.warmup < 0:
        parser.error("--warmup must be at least 0, and the other counts at least 1")
    if len(WORKLOADS[args.workload].batch(0)[0]) % args.microbatches:
        parser.error("--microbatches must divide the workload's batch size")
    if args.microbatches % args.accumulate:
        parser.error("--accumulate must divide --microbatches")
    known = ["single", "fsdp", "deepspeed", *(f"torch:{name}" for name in PLACEMENTS)]
    for peer, _, other in (peer.partition("=") for peer in args.peer):
        if other and other not in WORKLOADS:
            parser.error(f"unknown workload {other}: choose from {', '.join(WORKLOADS)}")
        if peer.partition("@")[0] not in known and peer.partition(":")[0] != "pipe":
            parser.error(f"unknown peer {peer}: choose from {peers}")
        if peer.startswith("deepspeed") and importlib.util.find_spec("deepspeed") is None:
            parser.error("the peer deepspeed needs `pip install deepspeed`")
    check_devices(parser, args)
    return args


def main():
    args = parse_arguments()
    os.environ.update(ENVIRONMENT, DS_ACCELERATOR=args.device)
    # Ranks fork from one server that has done the slow imports, which also evens out their base RSS.
    context = multiprocessing.get_context("forkserver")
    preload = ["torch._dynamo", "torch.distributed.pipelining"]
    if args.device == "cpu":  # Importing DeepSpeed may start CUDA, which does not survive a fork.
        preload += ["deepspeed"] * any(p.startswith("deepspeed") for p in args.peer)
    preload += ["lightning"] * any(p.startswith("pipe") for p in args.peer)
    preload += ["transformers.models.llama.modeling_llama"] * args.workload.startswith("llama")
    context.set_forkserver_preload(preload)
    with tempfile.TemporaryDirectory() as args.folder, ExitStack() as cleanup:
        contestants = []
        for index, peer in enumerate(args.peer):
            contestants.append(Contestant(peer, args, context, f"{args.folder}/store{index}"))
            cleanup.callback(contestants[-1].close)
        built = [contestant.collect() for contestant in contestants]
        total = args.warmup + args.steps
        for done in range(0, total, args.burst):
            for contestant in contestants:
                contestant.turn(min(args.burst, total - done))
    single = next((contestant for contestant in contestants if contestant.peer == "single"), None)
    for contestant, info in zip(contestants, built):
        print(json.dumps(summarize(contestant, info, contestants[0], single, args)))


if __name__ == "__main__":
    main()
