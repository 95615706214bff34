"""Giving a weight its first values only on the ranks that hold it."""
