"""Private: building, checking and storing the sketch of a model's head that the native back end searches.

Loading a model needs only `store` and `background`, so nothing that builds is imported before the first token.
"""
