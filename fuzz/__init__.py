"""Fuzzers for the parsers that gemlet has of its own. docs/internals/developing.md says how to run them."""
