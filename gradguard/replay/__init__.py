"""Turn a step into a smooth, repeatable function of its parameters that leaves no trace."""
