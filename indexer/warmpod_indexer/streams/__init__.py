"""Keeps each publisher's cache in step with its events, through gaps, restarts and floods."""
