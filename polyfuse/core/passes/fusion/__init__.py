"""The mechanics of joining two nests, for the passes that decide to."""
