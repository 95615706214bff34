"""Records the user's step as a graph of operations. Nothing here communicates: `runtime/` does that on request."""
