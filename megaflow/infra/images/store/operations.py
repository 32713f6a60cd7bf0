"""Imports all that the user namespace's workers do with images, before they lose the right to read it."""

from megaflow.infra.images.store import confine, export, objects, scan, stubs, sweep, trees

__all__ = ["confine", "export", "objects", "scan", "stubs", "sweep", "trees"]
