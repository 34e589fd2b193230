"""`--processes N`: front ends in processes of their own, around one scheduler."""
