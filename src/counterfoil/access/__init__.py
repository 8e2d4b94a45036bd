"""Authentication, authorization and auditing.

`authenticator` identifies a caller, `admission` checks a model call, and `context` is what every service starts from.
"""
