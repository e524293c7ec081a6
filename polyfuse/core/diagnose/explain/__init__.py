"""`polyfuse explain`: what a model was compiled to."""
