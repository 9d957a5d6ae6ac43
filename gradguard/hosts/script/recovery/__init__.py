"""Recover the step of a script from its loss, as a function that can run again."""
