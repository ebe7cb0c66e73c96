"""The CPU's half of a compile: builds C++ kernels, and records what they require of a machine."""
