"""Divides the layers of a stage among the ranks of the tensor axis."""
