"""What publishes events: the submitter, forks and retries, weights, pruning and the cloud's events."""
