"""The loop IR: immutable data that prints, parses and can be verified."""
