"""From Dynamo to a lowered program. Most of the core's use of torch's private API is here."""
