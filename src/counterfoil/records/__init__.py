"""The record of a call, and the privacy gate that all its text passes."""
