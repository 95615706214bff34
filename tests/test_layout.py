"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lightning_pipe"
TOP_DOWN = [
    "cli", "__init__", "strategy", "adapters", "checkpoint", "update", "runtime", "partition", "replay", "comm",
    "schedule", "options", "patching", "errors",
]  # fmt: skip
FORBIDDEN = {
    "schedule": ("torch", "lightning."),
    "comm": ("lightning.",),
    "replay": ("lightning_pipe.comm", "lightning."),
}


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
    files = list((PACKAGE / part).rglob("*.py")) or [PACKAGE / f"{part}.py"]
    found = [(path.name, name) for path in files for name in imports(path)]
    assert [each for each in found if f"{each[1]}.".startswith(above + FORBIDDEN.get(part, ()))] == []
