"""The interface that a target implements, and helpers for writing one."""
