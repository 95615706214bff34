"""Data loading: one rank of each replica reads the loader, and sends its batches and state to the other ranks."""
