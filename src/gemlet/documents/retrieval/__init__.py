"""From passages to an index, and from a query to the passages that match it."""
