"""The controller's side of the checker: pairing up the ranks' calls, and what goes wrong."""
