"""What a test log says, and which of a patch's changes count."""
