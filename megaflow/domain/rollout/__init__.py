"""A rollout's state, the moves of the built-in agents, and its trajectory."""
