"""The server on Ray Serve: a front in the command's own process, and the whole app in each replica.

Serve's own proxy is not used. It listens on every node of a shared cluster, has no place for guards that must come
before a body is read, and cannot be told which replica to take. So each replica is a deployment of its own.
"""
