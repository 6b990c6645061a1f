"""The transform that the first stage starts from."""
