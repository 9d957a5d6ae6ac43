"""Finite differences that are carried beside float32 values, so that no product runs in float64."""
