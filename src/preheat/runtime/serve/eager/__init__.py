"""What a frame needs when it is left to eager: cheap repeats, and news of entries that are stored later."""
