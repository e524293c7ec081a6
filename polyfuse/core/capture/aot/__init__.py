"""Tracing Dynamo's graph to ATen with AOTAutograd, and splitting it for training."""
