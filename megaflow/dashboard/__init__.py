"""The dashboard: read-only pages, written on the server from the monitors' indexes."""
