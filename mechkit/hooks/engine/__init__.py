"""Answers a stream of requests: what to compute, in which batches, and what may be kept."""
