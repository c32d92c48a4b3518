"""Ranking tools for a request. Only the modules that use embeddings import numpy."""
