"""From a call in the application to its record."""
