"""What publishes events: requests, forks, regrades, weights, pruning and the cloud's news."""
