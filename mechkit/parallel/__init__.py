"""Map a function over shards of work: here, on local processes, or on a Dask cluster."""

from mechkit.parallel.pool import Pool, open_pool

__all__ = ["Pool", "open_pool"]
