"""The guards that trainers get, which leave no trace in their checkpoints."""
