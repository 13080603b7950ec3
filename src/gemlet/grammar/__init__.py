"""Private: the grammars that constrain a reply, and the masks that they give the sampler."""
