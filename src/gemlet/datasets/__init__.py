"""Private: files of examples, as conversations or text, and then as the tokens that training reads."""
