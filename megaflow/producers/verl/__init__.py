"""The two names that users' verl configs give. The adapter itself is `megaflow.training.verl`."""
