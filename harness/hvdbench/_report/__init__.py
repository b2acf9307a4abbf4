"""Results, and their forms: terminal table, JSON, CSV, HTML and plots."""
