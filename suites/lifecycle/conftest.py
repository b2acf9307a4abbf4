from lifecycle.whole_jobs import launch

__all__ = ["launch"]
