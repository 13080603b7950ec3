"""The inverse of the readers above: the tensors, settings and tokenizer of each format, and its container."""
