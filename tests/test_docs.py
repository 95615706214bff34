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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_its_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_messages_in_troubleshooting_are_the_packages():
    """Numbers stand for values, and a message may be put together from parts."""
    trees = (ast.parse(path.read_text()) for path in (ROOT / "lightning_pipe").rglob("*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    parts = [part.strip() for quote in re.findall(r"`(.*?)`", "".join(cells)) for part in re.split(r"\d+", quote)]
    assert len(parts) > 15
    assert [part for part in parts if part not in texts] == []


def test_every_option_and_page_is_listed():
    assert set(re.findall(r"`(\w+)`", (ROOT / "docs/options.md").read_text())) >= OPTIONS
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
