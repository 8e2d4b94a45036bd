"""What a caller may ask of agent runs."""
