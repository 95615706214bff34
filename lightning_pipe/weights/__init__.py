"""Who holds each weight, and building, loading and moving it."""
