"""Training frameworks. Each only tells the guard what is happening."""
