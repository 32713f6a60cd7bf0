"""Where the images of local sandboxes come from: a registry, a Docker engine, an archive or a Dockerfile."""
