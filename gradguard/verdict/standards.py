"""How wrong a gradient must be to fail, and how much a check must be able to see to pass."""

TOLERANCE = 2e-3
"""A gradient that is off by less than this share of its size is not called broken. As a distance it is half that."""
TARGET = 1e-2
"""A tensor counts as checked only if a fault of this size would have been seen."""
TARGET_16_BIT = 0.3
"""The same, for what only happens in a 16-bit format."""


def is_coarse(epsilon: float) -> bool:
    return epsilon > 1e-5


MOST_UNRESOLVED = 0.2
"""If rounding hides more than this share of the exercised tensors, the check has no verdict."""
MOST_UNRESOLVED_IF_RULE_IS_CHECKED = 0.5
"""The same for a 16-bit or compiled gradient, whose backward rule has been checked on its own."""
