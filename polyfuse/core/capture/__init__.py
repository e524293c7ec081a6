"""From Dynamo to a lowered program. The core uses torch's private API here alone."""
