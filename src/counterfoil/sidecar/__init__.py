"""The proxy for one run that `counterfoil sidecar` serves. docs/sidecar.md describes it."""
