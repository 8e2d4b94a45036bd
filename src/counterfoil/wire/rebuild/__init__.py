"""Turns a stream back into the JSON that the same call would have returned unstreamed."""
