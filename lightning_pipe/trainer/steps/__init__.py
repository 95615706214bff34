"""The step hooks, with what they log, measure and show."""
