"""`polyfuse replay`: a bundle, run alone."""
