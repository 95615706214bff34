"""Loaders: who reads, and how batches and the loader's state reach the other ranks."""
