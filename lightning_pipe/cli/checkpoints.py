"""`lightning-pipe export` and `lightning-pipe inspect`."""

import argparse
import math
from collections import Counter
from typing import Any

from tqdm import tqdm

from lightning_pipe.checkpoint.export import export_checkpoint, progress_bar
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.manifest import OWN_FILE, Manifest
from lightning_pipe.checkpoint.reader import Reader
from lightning_pipe.tree import show

_SECTIONS = {"state_dict": "Weights", "optimizer_states": "Optimizer state"}
_CHECKPOINT_HELP = "the checkpoint's file or folder: a path or an fsspec URL"


def add_commands(commands: Any) -> None:
    export = commands.add_parser("export", help="write a checkpoint as one file, or its weights as safetensors")
    export.add_argument("sharded", metavar="CHECKPOINT", help=_CHECKPOINT_HELP)
    export.add_argument("file", metavar="FILE", help="NAME.safetensors for the weights, or else a Lightning checkpoint")
    export.add_argument(
        "--strip-prefix", default="", metavar="NAME", help="export this submodule alone, by its own names (safetensors)"
    )
    export.add_argument("--trust", action="store_true", help="load arbitrary pickled objects, which can run code")
    export.set_defaults(run=_export)

    inspect = commands.add_parser("inspect", help="show a checkpoint's step, layout and sizes, and verify it")
    inspect.add_argument("sharded", metavar="CHECKPOINT", help=_CHECKPOINT_HELP)
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")
    inspect.add_argument("--quick", action="store_true", help="check the files' sizes, but not their checksums")
    inspect.set_defaults(run=_inspect)


def _export(arguments: argparse.Namespace) -> None:
    export_checkpoint(
        arguments.sharded, arguments.file, strip_prefix=arguments.strip_prefix, weights_only=not arguments.trust
    )
    print(f"Wrote {arguments.file}")


def _inspect(arguments: argparse.Namespace) -> None:
    reader = Reader(Location.of(arguments.sharded))
    manifest = reader.manifest
    rows = _overview(manifest)
    width = max(len(label) for label, _ in rows)
    print("\n".join(f"{label:<{width}}  {value}" for label, value in rows))
    for record in manifest.tensors if arguments.tensors else ():
        print(f"{' = '.join(map(show, record.paths))}  {record.dtype}  {list(record.shape)}")
    if arguments.quick:
        reader.check_sizes()
        print("All files have their sizes. Checksums were not verified.")
        return
    with progress_bar("Verifying", sum(record.nbytes for record in manifest.tensors)) as bar:
        reader.verify(bar.update)
    print("All checksums match.")


def _overview(manifest: Manifest) -> list[tuple[str, str]]:
    summary = manifest.summary
    axes = " x ".join(f"{summary.get(f'{axis}_parallel_size')} {axis}" for axis in ("pipeline", "data", "tensor"))
    rows = [
        ("Format version", str(manifest.version)),
        ("Step", f"{summary.get('global_step')} (epoch {summary.get('epoch')})"),
        ("Layout", axes),
    ]
    sizes: Counter[str] = Counter()
    values: Counter[str] = Counter()
    for record in manifest.tensors:
        section = _SECTIONS.get(str(record.paths[0][0]), "Other tensors")
        sizes[section] += record.nbytes
        values[section] += math.prod(record.shape)
    rows += [(section, f"{_size(size)}, {values[section]:,} values") for section, size in sizes.items()]
    return rows + [("File" if name == OWN_FILE else name, _size(size)) for name, size in manifest.files.items()]


def _size(count: int) -> str:
    return f"{count} B" if count < 1000 else tqdm.format_sizeof(count, "B")
