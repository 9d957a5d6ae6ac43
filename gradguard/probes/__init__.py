"""Measurements on a repeatable loss: slopes along directions, rounding noise, and the balance of each operation."""
