"""Importing this registers the agent loop with verl."""

from megaflow.training.verl.loop import MegaFlowLoop as MegaFlowLoop
