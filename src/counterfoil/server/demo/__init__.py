"""`counterfoil demo`: a throwaway install with sample traffic."""
