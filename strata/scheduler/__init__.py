"""Requests in, Steps out. Integers only."""
