"""Routed experts. A family declares them and routes to them; where they live is decided here."""
