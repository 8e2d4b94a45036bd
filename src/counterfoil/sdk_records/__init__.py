"""Content-blind records from an SDK: taking them in, reading them back, and what a workspace sets for them."""
