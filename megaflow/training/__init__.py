"""The reference trainer, and adapters for others."""
