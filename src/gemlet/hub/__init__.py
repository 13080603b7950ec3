"""Private: from the name that a user gives a model to its files on disk."""
