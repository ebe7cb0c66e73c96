"""What preheat uses of torch's private interface, and every way in which the tested versions differ."""
