"""What a step would take, and the largest input that fits, found on fake tensors."""
