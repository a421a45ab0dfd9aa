"""Worker processes for a user's code, where a call can be killed with all that it has started.

    driver --- fork server --- keeper --- worker --- whatever the call starts

The fork server has imported vime once, so a new worker is ready in milliseconds. Each worker imports the user's code
itself, since threads and devices do not survive a fork. When the worker dies or the driver closes their socket, its
keeper kills all that is left.
"""
