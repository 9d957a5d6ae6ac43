"""Decide from the probes whether a gradient is right. A pass needs agreement; a failure needs proof."""
