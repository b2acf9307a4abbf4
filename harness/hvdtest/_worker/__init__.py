"""The process of a rank that collects and runs tests."""
