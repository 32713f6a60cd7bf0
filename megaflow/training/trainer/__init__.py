"""The reference trainer: GSPO on FSDP2, fed by the public client."""
