"""One call, from admission to record. It is handed the parts that `ports` describes."""
