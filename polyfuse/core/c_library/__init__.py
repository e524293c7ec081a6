"""`polyfuse build`: the part of making a C library of an export that is the same for any target."""
