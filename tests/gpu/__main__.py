"""`make test-gpu`: runs all of tests/gpu, and ends with a table for a bug report. Arguments go to pytest."""

import importlib.util
import sys

NEEDED = ("torch", "lightning", "pytest", "numpy", "safetensors")

if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or run `make test-gpu PYTHON=<another>`.")

from tests.gpu.report import main  # noqa: E402

sys.exit(main(sys.argv[1:]))
