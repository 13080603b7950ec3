"""Results in the forms in which people check them, and their corrections read back."""
