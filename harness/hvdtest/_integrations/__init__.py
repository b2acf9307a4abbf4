"""Keeping other tools and pytest's own plugins working when tests run on several processes."""
