"""The graph of a step, its batch dimensions and its evaluation. It knows no process group."""
