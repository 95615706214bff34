"""Runs tests under `pytorch_lightning`, on a copy with the imports rewritten. The arguments are pytest's."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
REWRITES = {
    r"\bimport lightning as L\b": "import pytorch_lightning as L",
    r"\bfrom lightning import\b": "from pytorch_lightning import",
    r"\blightning\.pytorch\b": "pytorch_lightning",
    r"\blightning\.fabric\b": "lightning_fabric",
    r"(?m)^( *)from lightning_pipe import .*\b(PipeStrategy|PipelineTrace)\b.*": (
        r"\g<0>\n\1from lightning_pipe.pytorch_lightning import PipelineTrace, PipeStrategy"
    ),
    r"\blightning_pipe\.(PipeStrategy|PipelineTrace)\b": r"lightning_pipe.pytorch_lightning.\1",
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("tests", "examples"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        for path in (*Path(folder).rglob("*.py"), *Path(folder).rglob("*.yaml")):
            text = path.read_text()
            for old, new in REWRITES.items():
                text = re.sub(old, new, text)
            path.write_text(text)
        for name in ("pyproject.toml", "lightning_pipe", "lightning_pipe_hook.py"):
            Path(folder, name).symlink_to(ROOT / name)
        return subprocess.call([sys.executable, "-m", "pytest", *sys.argv[1:]], cwd=folder)


if __name__ == "__main__":
    sys.exit(main())
