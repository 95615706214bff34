"""Imports point one way, and private names of other libraries stay in compat/."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ParallelStrategy

from lightning_pipe.compat import lightning

PACKAGE = Path(__file__).parents[1] / "lightning_pipe"
TOP_DOWN = [
    "cli", "pytorch_lightning", "__init__", "strategy", "trainer", "checkpoint", "optim", "runtime", "batch", "weights",
    "plan", "capture", "graph", "comm", "schedule", "options", "limits", "gradient_hooks", "operations", "randomness",
    "compat", "tree", "patching", "errors",
]  # fmt: skip
FORBIDDEN = {
    "schedule": ("torch", "lightning_pipe.compat.lightning"),
    "comm": ("lightning_pipe.compat.lightning",),
    "graph": ("lightning_pipe.comm.", "lightning_pipe.compat.lightning"),
    "capture": ("lightning_pipe.comm.", "lightning_pipe.compat.lightning"),
}
PUBLIC_IN_NAMED_TUPLES = {"_asdict", "_replace", "_fields", "_make"}
# Marks that the package itself leaves on objects, and endings of names.
OWN_STRINGS = {"_has_parallel_style", "_pretrained_sources", "_like", "_units"}
OWN_STRINGS |= {"_max", "_norm", "_model_eval", "_model_train"}


def files_of(part):
    return sorted((PACKAGE / part).rglob("*.py")) or [PACKAGE / f"{part}.py"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "part", sorted(path.stem for path in PACKAGE.iterdir() if path.stem not in ("__pycache__", "py"))
)
def test_a_part_imports_only_from_below(part):
    above = tuple(f"lightning_pipe.{name}." for name in TOP_DOWN[: TOP_DOWN.index(part)])
    found = [(path.name, name) for path in files_of(part) for name in imports(path)]
    assert [each for each in found if f"{each[1]}.".startswith(above + FORBIDDEN.get(part, ()))] == []


def test_lightning_is_imported_in_one_place():
    """Only one of its two namespaces need be installed."""
    namespaces = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
    found = {path for path in PACKAGE.rglob("*.py") for name in imports(path) if f"{name}.".startswith(namespaces)}
    assert {path.stem for path in found} == {"lightning", "lightning_cli", "pytorch_lightning"}


def type_names(path):
    for node in ast.parse(path.read_text()).body:
        match node:
            case ast.ClassDef(name) | ast.Assign([ast.Name(name)]) if re.fullmatch(r"_?[A-Z][a-z]\w*", name):
                yield name


def test_no_type_name_is_defined_twice():
    counts = Counter(name for path in PACKAGE.rglob("*.py") for name in type_names(path))
    assert counts["Node"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


def classes_tested_for(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("isinstance" | "issubclass"), [_, kind]) | ast.Compare(
                _, [ast.Is() | ast.IsNot()], [kind]
            ):
                yield from map(ast.unparse, kind.elts if isinstance(kind, ast.Tuple) else [kind])


def test_a_test_for_a_class_of_lightning_covers_both_namespaces():
    """Write `isinstance(item, every(Class))`."""
    found = {
        (path.name, name) for path in PACKAGE.rglob("*.py") for name in classes_tested_for(ast.parse(path.read_text()))
    }
    assert ("checks.py", "every(CPUAccelerator, CUDAAccelerator)") in found
    assert {each for each in found if each[1] in vars(lightning)} == set()


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.arg(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def mentioned_names(tree):
    """Strings count too, since `getattr` and `replaced` take names that way."""
    in_f_strings = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.FunctionDef(name):
                yield name
            case ast.alias(name) | ast.ImportFrom(str(name)):
                yield from name.split(".")
            case ast.Constant(str(text)) if node not in in_f_strings:
                yield text


def inherited_names():
    concrete = type("Concrete", (ParallelStrategy,), dict.fromkeys(ParallelStrategy.__abstractmethods__))
    return set(dir(concrete()))


def foreign_private_names(sources):
    """The private names that the sources use and none of them defines, and those that a strategy inherits."""
    trees = {label: ast.parse(source) for label, source in sources.items()}
    own = {name for tree in trees.values() for name in defined_names(tree)} | PUBLIC_IN_NAMED_TUPLES | OWN_STRINGS
    own -= inherited_names()
    return {
        (label, name)
        for label, tree in trees.items()
        for name in mentioned_names(tree)
        if re.fullmatch(r"_[A-Za-z]\w*", name) and name not in own
    }


def names_an_operator(label, name):
    """The tables of rules go by aten's names. If one of those goes away, its rule is merely unused."""
    operators = torch._C._dispatch_get_all_op_names()
    return label.startswith(("graph/", "runtime/")) and any(each.startswith(f"aten::{name}") for each in operators)


def test_private_names_of_other_libraries_stay_in_compat():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "compat"]
    found = foreign_private_names({str(path.relative_to(PACKAGE)): path.read_text() for path in paths})
    assert {(label, name) for label, name in found if not names_an_operator(label, name)} == set()


# Private names that are not in compat/required.py. Some are only looked for, or belong to older versions of torch.
OPTIONAL = {
    "_AcceleratorConnector", "_NoopSaveInputs", "_check_config_and_set_final_flags", "_clear_sharding_prop_cache",
    "_encodings", "_gen_transform_infos", "_grouped_mm", "_init_weights", "_is_view", "_log_model", "_op_dispatcher",
    "_redistribute", "_reset_parameters", "_verify_strategy_supports_compile",
}  # fmt: skip
# Others exist only on objects that a run makes. Reading them there fails with their name.
READ_LATE = {"_current_frames", "_getframe", "_forward_cls", "_last_val_time", "_mode", "_timeout", "_throughputs"}
READ_LATE |= {"_untyped_storage"}
# The rest are conventions, which only the tests of their behaviour can pin.
CONVENTIONS = {"_device", "_extra_state", "_hooks", "_is_param", "_metadata", "_orig_mod", "_raw_saved_"}
CONVENTIONS |= {"_fn", "_torchdynamo_orig_backend"}
CONVENTIONS |= {"_foreach_", "_is_hf_initialized", "_forward_", "_state_dict", "_load_state_dict"}


def test_every_private_name_that_is_needed_is_checked_at_run_time():
    sources = {path.name: path.read_text() for path in files_of("compat")}
    checked = set(re.findall(r"\w+", sources.pop("required.py")))
    used = {name for _, name in foreign_private_names(sources)}
    assert used - checked == OPTIONAL | READ_LATE | CONVENTIONS


@pytest.mark.parametrize(
    "source",
    [
        "trainer._signal_connector.teardown()",
        "loop._restarting = True",
        "getattr(trainer, '_last_val_time')",
        "from torch.utils._pytree import tree_map",
        "from lightning.fabric.utilities.distributed import _sync_ddp",
        "self._launcher = None",
        "def _configure_launcher(self): ...",
    ],
)
def test_each_way_to_use_a_private_name_is_found(source):
    assert len(foreign_private_names({"": source})) == 1
