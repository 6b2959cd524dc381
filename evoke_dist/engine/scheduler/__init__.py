"""The loop that decides what runs next. It holds no tensors, so it is tested without a model."""
