"""Training with verl: its agent loop hands rollouts to MegaFlow, whose gateways sample from verl's own engines."""
