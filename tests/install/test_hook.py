import sys
from textwrap import dedent

import pytest

from tests.install.programs import ROOT, run_program

REGISTRY = """
class Registry(dict):
    def register(self, name, factory, description):
        self[name] = factory

StrategyRegistry = Registry()
"""


def python(code, folder, *flags, **variables):
    return run_program([sys.executable, *flags, "-c", dedent(code)], folder, **variables).splitlines()


@pytest.fixture
def bare(tmp_path):
    """Runs code with only the standard library, the hook and a stand-in for Lightning's registry."""
    (tmp_path / "lightning/pytorch").mkdir(parents=True)

    def run(code, registry=REGISTRY, **variables):
        (tmp_path / "lightning/pytorch/strategies.py").write_text(registry)
        prelude = "import sys\nfrom lightning_pipe_hook import install\n"
        return python(prelude + dedent(code), tmp_path, "-S", PYTHONPATH=str(ROOT), **variables)

    return run


@pytest.mark.parametrize(
    "before", ["install()", "install(); install()", "import lightning.pytorch.strategies; install()"]
)
def test_the_name_is_registered_without_importing_the_package(bare, before):
    assert bare(f"""
        {before}
        import lightning.pytorch.strategies as module
        print(*module.StrategyRegistry, "lightning_pipe" in sys.modules)
        print(type(module.__loader__).__name__, type(module.__spec__.loader).__name__)
    """) == ["pipe False", "SourceFileLoader SourceFileLoader"]


def test_it_imports_nothing_until_the_program_does(bare):
    assert bare("install(); print([name for name in sys.modules if 'lightning' in name])") == [
        "['lightning_pipe_hook']"
    ]


def test_looking_for_a_module_does_not_use_up_the_hook(bare):
    assert bare("""
        import importlib.util
        install()
        print(importlib.util.find_spec("lightning.pytorch.strategies").loader.get_filename().endswith("strategies.py"))
        import lightning.pytorch.strategies as module
        print(*module.StrategyRegistry)
    """) == ["True", "pipe"]


def test_it_works_beside_another_finder_that_delegates(bare):
    assert bare("""
        class Other:
            def find_spec(self, *args):
                return next(filter(None, (each.find_spec(*args) for each in sys.meta_path if each is not self)), None)

        sys.meta_path.insert(0, Other())
        install()
        import lightning.pytorch.strategies as module
        print(*module.StrategyRegistry)
    """) == ["pipe"]


@pytest.mark.parametrize("value", ["0", "False"])
def test_the_opt_out_leaves_imports_alone(bare, value):
    code = """
        finders = list(sys.meta_path)
        install()
        import lightning.pytorch.strategies as module
        print(module.StrategyRegistry, finders == sys.meta_path)
    """
    assert bare(code, LIGHTNING_PIPE_AUTOLOAD=value) == ["{} True"]


def test_it_keeps_another_strategy_of_that_name(bare):
    code = "install(); import lightning.pytorch.strategies as module; print(module.StrategyRegistry)"
    assert bare(code, REGISTRY + "StrategyRegistry['pipe'] = 'theirs'") == ["{'pipe': 'theirs'}"]


def test_a_lightning_that_it_does_not_know_still_imports(bare):
    assert bare("install(); import lightning.pytorch.strategies; install(); print('fine')", registry="") == ["fine"]


def test_it_does_not_hide_an_error_in_lightning(bare):
    code = """
        install()
        try:
            import lightning.pytorch.strategies
        except ZeroDivisionError:
            print("raised")
    """
    assert bare(code, registry="1 / 0") == ["raised"]


@pytest.mark.parametrize(
    "imports",
    [
        "lightning, pytorch_lightning",
        pytest.param("torch, pytorch_lightning, lightning", marks=pytest.mark.slow),
        pytest.param("lightning_pipe, pytorch_lightning, lightning", marks=pytest.mark.slow),
    ],
)
def test_the_installed_hook_serves_both_trainers(tmp_path, imports):
    code = f"""
        import sys, {imports}
        print("lightning_pipe" in sys.modules)
        trainers = [lightning.Trainer, pytorch_lightning.Trainer]
        strategies = [trainer(strategy="pipe", accelerator="cpu").strategy for trainer in trainers]
        print(*(type(each).__module__ for each in strategies))
        print(type(pytorch_lightning.Trainer(strategy="ddp", accelerator="cpu").strategy).__name__)
        for trainer, other, module in zip(trainers, strategies[::-1], (lightning, pytorch_lightning)):
            class Module(module.LightningModule):
                test_step = print
            try:
                trainer(strategy=type(other)(), accelerator="cpu").test(Module(), [])
            except ValueError as error:
                print(error)
    """
    is_imported, found, other, *refusals = python(code, tmp_path, PYTHONPATH=str(ROOT))
    assert (is_imported, other) == (str("lightning_pipe" in imports), "DDPStrategy")
    assert found == "lightning_pipe.strategy lightning_pipe.pytorch_lightning"
    assert [each.rpartition(" ")[2] for each in refusals] == [
        "lightning_pipe.PipeStrategy.",
        "lightning_pipe.pytorch_lightning.PipeStrategy.",
    ]
