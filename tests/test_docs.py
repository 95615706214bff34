"""The manual's snippets run, its links lead somewhere, and it lists every option."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import yaml

import lightning_pipe
from lightning_pipe import PipeStrategy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONS = set(inspect.signature(PipeStrategy).parameters)


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_snippets(sources):
    names = {"__name__": "__main__"}
    for source in sources:
        exec(source, names)
    return float(names["trainer"].callback_metrics["loss"]), names["trainer"].strategy.topology.pipeline.size


def test_getting_started_runs_as_written(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = ranks.run(2, run_snippets, snippets(ROOT / "docs/getting-started.md", "python"))
    assert first == second
    assert 0 < first[0] < 1
    assert first[1] == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_use_only_what_exists(page):
    """Those that are fragments are parsed, their imports are run, and their strategies are built."""
    for source in snippets(page, "python"):
        names = dict(vars(lightning_pipe))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                exec(ast.unparse(node), names)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "PipeStrategy":
                assert isinstance(eval(ast.unparse(node), names), PipeStrategy)
    for source in snippets(page, "yaml"):
        strategy = yaml.safe_load(source).get("trainer", {}).get("strategy")
        if isinstance(strategy, dict):
            assert set(strategy["init_args"]) <= OPTIONS
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_every_option_and_page_is_listed():
    assert set(re.findall(r"`(\w+)`", (ROOT / "docs/options.md").read_text())) >= OPTIONS
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
