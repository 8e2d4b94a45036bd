"""Loaded by schemathesis, in its own environment."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    """It learns names from replies, and would sooner or later revoke its own key."""
    if case.method != "GET" and (case.path_parameters or {}).get("name") == "admin":
        case.path_parameters["name"] = "spare"
