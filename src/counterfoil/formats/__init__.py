"""Files that leave the gateway."""
