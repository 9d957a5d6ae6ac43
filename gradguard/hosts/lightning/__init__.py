"""Lightning, under both of its names. No other part of gradguard imports it."""
