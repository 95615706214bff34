"""Who holds each weight and each copy of one, and how code outside a step uses them all as one model."""
