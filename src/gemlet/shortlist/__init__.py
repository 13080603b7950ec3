"""Private: building, checking and storing the sketch of a model's head that the native back end searches.

Loading a model needs only `store`, so nothing that builds is imported on the way to the first token.
"""
