"""Getting, building, sharing and evicting container images."""
