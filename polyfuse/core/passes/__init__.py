"""Program-to-program rewrites, each in its own file, and their helpers. See `pipeline`."""
