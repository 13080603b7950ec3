"""Answers and extracted fields, each with a quote that is a real span of its source."""
