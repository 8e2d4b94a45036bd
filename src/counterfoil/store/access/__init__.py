"""The stored state of an installation: who may call it, its settings and its nodes."""
