"""Runs beside an engine and mirrors its cache, so that any indexer can become exact at any time."""
