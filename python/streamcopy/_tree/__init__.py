"""The calls that move nested containers of arrays."""
