"""A sandbox's changes as layers in the blob store, from which any host brings it back.

`files`, `processes` and `operations` run outside the host's process, and import only the standard library.
"""


class NoCheckpoint(Exception):
    """Why one cannot be taken or restored."""
