"""From kernels to launchers: vendors' compilers in child processes, and the cache."""
