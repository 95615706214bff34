"""From a Python function to a graph. It knows no process group."""
