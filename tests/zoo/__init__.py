"""Correct models that mislead checkers, and faults with their fixed twins."""
