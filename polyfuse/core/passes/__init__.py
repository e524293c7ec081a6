"""Program-to-program rewrites, one a file; `pipeline` lists them in order."""
