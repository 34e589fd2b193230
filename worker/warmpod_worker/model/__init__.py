"""The torch back end. Nothing outside this package imports torch."""
