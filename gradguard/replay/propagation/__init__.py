"""Finite differences that are propagated beside float32 values, so that no product runs in float64."""
