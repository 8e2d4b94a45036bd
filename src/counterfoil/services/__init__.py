"""What a caller may ask for. The API and the command line both come through here."""
