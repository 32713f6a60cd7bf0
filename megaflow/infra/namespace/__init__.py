"""The user namespace in which local sandboxes are started, and their files are read and written, with no real root.

Its process imports only the standard library and the modules in `server.MODULES`, so that it starts quickly.
"""
