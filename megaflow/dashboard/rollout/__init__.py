"""The pages of one rollout."""
