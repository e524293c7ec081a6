"""`polyfuse verify`: the first kernel or pass that is wrong."""
