"""Images by content, for local sandboxes: packs in the blob store, and on each host the files and layers' trees.

The modules that `operations` imports run in the user namespace's workers.
"""
