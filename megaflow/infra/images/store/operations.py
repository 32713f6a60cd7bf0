"""Imports all that the user namespace's workers do with images, before they lose the right to read it."""

from megaflow.infra.images.store import confine, export, scan, stubs, sweep, unpack

__all__ = ["confine", "export", "scan", "stubs", "sweep", "unpack"]
