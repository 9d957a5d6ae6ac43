"""The guard of a training run: when to check, what to sample, and what follows a report. It knows no host."""
