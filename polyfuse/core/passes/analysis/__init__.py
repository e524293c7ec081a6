"""Analyses of programs and loops that several passes use."""
