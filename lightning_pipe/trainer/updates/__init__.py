"""The optimizer's hooks: stepping, clipping and the loss scale."""
