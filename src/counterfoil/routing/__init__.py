"""Which provider is next: the providers of a model, retries and fallback, and circuit breakers."""
