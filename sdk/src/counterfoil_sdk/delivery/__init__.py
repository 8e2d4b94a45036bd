"""From a record to its receipt. Nothing here ever holds a prompt or an answer."""
