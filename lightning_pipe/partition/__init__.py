"""Units, their costs, the cuts between stages, and putting weights where they belong."""
