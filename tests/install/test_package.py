import ast
import shutil
import site
import sys
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.install.programs import EXAMPLES, ROOT, run_program

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SOURCES = [ROOT / "lightning_pipe_hook.py", *(ROOT / "lightning_pipe").rglob("*.py")]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_package_that_the_code_imports_is_declared():
    declared = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["hub"]
    names = {canonicalize_name(Requirement(line).name) for line in declared}
    imported = {name for path in SOURCES for name in imports_of(path)}
    imported -= {*sys.stdlib_module_names, "lightning_pipe", "lightning_pipe_hook"}
    imported -= {"pytorch_lightning", "lightning_fabric"}  # they stand in for `lightning`, which also installs them
    providers = packages_distributions()
    assert "torch" in imported
    assert {name for name in imported if not names & set(map(canonicalize_name, providers.get(name, [name])))} == set()


def pins(file):
    lines = [line for line in (ROOT / file).read_text().splitlines() if not line.startswith("#")]
    return {canonicalize_name(name): Version(version) for name, version in (line.split("==") for line in lines)}


def test_the_declared_ranges_end_at_the_tested_versions():
    extras = PROJECT["optional-dependencies"]
    pinned, lowest, highest = map(pins, ["requirements.txt", "constraints/lowest.txt", "constraints/highest.txt"])
    for requirement in map(Requirement, PROJECT["dependencies"] + extras["hub"] + extras["examples"]):
        if requirement.marker:  # a backport, which only the oldest Python installs
            continue
        name = canonicalize_name(requirement.name)
        ends, top = {each.operator: Version(each.version) for each in requirement.specifier}, highest[name]
        assert f"{lowest[name]}.".startswith(f"{ends['>=']}."), requirement
        assert lowest[name] <= pinned[name] <= top, requirement
        # Users cannot always choose these two, so what the package needs of them is checked at run time.
        assert ends.get("<") == (None if name in ("torch", "lightning") else Version(f"{top.major + 1}")), requirement


def build_wheel(folder):
    """From a copy, because a build leaves files beside its sources."""
    source = folder / "source"
    shutil.copytree(ROOT / "lightning_pipe", source / "lightning_pipe", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "lightning_pipe_hook.py"):
        shutil.copy(ROOT / name, source)
    run_program(
        [sys.executable, "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", source], folder
    )
    shutil.rmtree(source)
    return next(folder.glob("*.whl"))


def new_environment(folder):
    """It borrows the installed dependencies, but not the editable install: a plain path runs no .pth files."""
    venv.create(folder)
    packages, borrowed = next(folder.glob("lib/*/site-packages")), folder / "borrowed"
    borrowed.mkdir()
    for path in Path(site.getsitepackages()[0]).iterdir():
        if "lightning_pipe" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")
    return folder / "bin/python"


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    wheel = build_wheel(tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert files == {path.relative_to(ROOT).as_posix() for path in SOURCES} | {"lightning_pipe/py.typed"}

    python = new_environment(tmp_path / "environment")
    run_program([python, "-m", "pip", "install", "--no-index", wheel], tmp_path)
    where = "import importlib.util; print(importlib.util.find_spec('lightning_pipe').origin)"
    assert run_program([python, "-c", where], tmp_path).startswith(str(tmp_path))
    for name in ("demo.py", "common.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    output = run_program([python, "demo.py", "--steps=3"], tmp_path)
    assert "step    3  loss" in output
    assert "Sample: The value of the " in output
