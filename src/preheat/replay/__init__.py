"""The warm path. It imports torch, but neither Dynamo nor Inductor unless a stored program needs them."""
