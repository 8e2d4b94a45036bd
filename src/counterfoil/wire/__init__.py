"""The providers' protocols: bytes in, facts out, and no I/O."""
