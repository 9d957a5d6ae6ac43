"""Follow the gradient from the backward pass to the weights, for the update after each check."""
