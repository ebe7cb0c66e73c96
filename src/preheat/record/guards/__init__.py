"""Turns Dynamo's guards and bytecode into data that another process can check and run."""
