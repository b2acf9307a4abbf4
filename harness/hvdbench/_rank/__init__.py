"""What runs inside a rank.

A peer's environment may hold only NumPy and that peer. So nothing here imports the rest of
hvdbench, and each library is imported only to be measured. `boot` makes `_hvdbase` importable.
"""
