"""Runs a reward function in worker processes, where a call can be killed with all that it has started.

    driver --- fork server --- keeper --- worker --- whatever the function starts

The fork server has imported vime once, so a new worker is ready in milliseconds. Each worker imports the function
itself, since threads and devices do not survive a fork. When the worker dies or the driver closes their socket, its
keeper kills all that is left.
"""
