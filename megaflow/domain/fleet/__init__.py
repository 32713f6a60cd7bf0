"""Which instances to rent, and which to give back."""
