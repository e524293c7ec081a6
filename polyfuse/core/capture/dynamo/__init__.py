"""Calling Python under Dynamo, and the guards that it leaves out."""
