"""Private: measuring models on text, and on the questions and tasks that users bring."""
