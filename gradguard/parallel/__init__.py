"""What the guard knows of PyTorch's and DeepSpeed's ways to spread a run over processes."""
