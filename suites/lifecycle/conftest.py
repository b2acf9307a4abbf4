from jobs.job import launch

__all__ = ["launch"]
