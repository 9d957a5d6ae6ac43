"""The real training step: the state it started from, and the gradient it produced."""
