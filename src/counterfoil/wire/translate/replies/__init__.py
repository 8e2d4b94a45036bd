"""A provider's reply, written again for the client. A whole reply goes the way of a stream, and is then rebuilt."""
