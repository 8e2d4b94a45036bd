"""Facts about providers and models, as data. Other code reads a profile's fields and never tests a provider's name."""
