"""The proxy for one run that `counterfoil sidecar` serves. docs/reference/sidecar.md describes it."""
