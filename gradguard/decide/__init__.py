"""Choose what to measure, and turn the measurements into a verdict."""
