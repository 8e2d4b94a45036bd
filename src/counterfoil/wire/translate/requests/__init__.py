"""A client's request, written again for the provider."""
