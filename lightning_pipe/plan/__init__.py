"""Units, their costs, and the cuts between stages."""
