"""Strata: an LLM server for mixture-of-experts models on one GPU plus RAM."""
