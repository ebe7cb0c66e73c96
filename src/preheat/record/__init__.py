"""The cold path: drives Dynamo and Inductor, and turns what they make into records."""
