"""Sends notifications to the operator. `webhook` posts budget warnings."""
