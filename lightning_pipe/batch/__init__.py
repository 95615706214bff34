"""Splits a batch into parts and merges their outputs, and combines the replicas' losses into that of all their rows."""
