"""compile(), install(), and what is done with each frame."""
