"""A script that knows nothing of the guard: `gradguard run`, `gradguard check` and `watch()`."""
