"""Checks for unit tests and plain PyTorch loops. None of them imports Lightning."""
