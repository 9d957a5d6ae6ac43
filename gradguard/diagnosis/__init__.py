"""Say where a fault is, and of what kind."""
