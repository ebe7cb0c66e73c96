"""What is stored, as plain data. Nothing here imports torch or runs stored code."""
