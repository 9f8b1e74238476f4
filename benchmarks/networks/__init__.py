"""Networks that are written in PyTorch, timed as they are and as napc converts them."""
