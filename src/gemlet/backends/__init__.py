"""Private: implementations of the ops protocol."""
