"""Private: the maths of the models, written once against the ops protocol."""
