"""The commands of `counterfoil runs` that reach a server over HTTP."""
