"""`counterfoil demo`: a temporary installation with sample traffic."""
