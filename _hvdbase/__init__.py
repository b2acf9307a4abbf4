"""What hvdlib, hvdtest and hvdbench share. It needs only the standard library.

It lies outside `hvdlib`, because importing anything from there loads NumPy and the native module.
hvdtest's ranks import it before pytest starts, hence PYTEST_DONT_REWRITE.
"""
