"""A rank's side of the checker, whichever library it calls."""
