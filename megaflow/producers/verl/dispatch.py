"""The agent loop manager for verl's V1 trainers."""

from megaflow.training.verl.dispatch import CheckedDispatch as CheckedDispatch
