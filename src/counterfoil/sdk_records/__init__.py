"""The backend of the SDK's content-free records: `ingest` stores them, and `service` and `export` read them."""
