"""Images by content, for local sandboxes: packs in the blob store, and on each host the files and layers' trees.

`scan`, `unpack`, `sweep`, `export`, `stubs` and what they import run in the user namespace's workers.
"""
