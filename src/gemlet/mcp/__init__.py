"""Private: the server behind `gemlet mcp`, which lets an agent search, read and ask some documents and no others."""
