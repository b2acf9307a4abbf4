"""The parent of each worker, which reports its crash and kills what it leaves behind."""
