import pytest

from lightning_pipe.cli import main


@pytest.fixture
def plan(capsys):
    def run(arguments, code=0):
        assert main(["plan", *arguments.split()]) == code, capsys.readouterr().err
        output = capsys.readouterr()
        return output.err if code else output.out

    return run
