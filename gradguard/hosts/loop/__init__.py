"""A loop of the user's own, also under Fabric, Accelerate or Hugging Face's ``Trainer``."""
