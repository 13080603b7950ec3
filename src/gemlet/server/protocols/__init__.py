"""OpenAI's and Anthropic's APIs. Each translates its request to a `Task`, and a reply to its own events."""
