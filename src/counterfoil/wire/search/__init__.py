"""A provider's web search tool, played by a function that the gateway answers."""
