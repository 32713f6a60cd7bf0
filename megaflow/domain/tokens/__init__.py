"""Token sequences, and which weights sampled them."""
