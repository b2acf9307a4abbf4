from collectives.every_backend import backend

__all__ = ["backend"]
