"""Changes to Dynamo's graph before AOTAutograd traces it."""
