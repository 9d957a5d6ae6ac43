"""Random models, each with a faulty twin. Run ``python -m tests.fuzz --help``."""
