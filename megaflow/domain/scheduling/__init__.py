"""Which rollout starts next, and on which host."""
