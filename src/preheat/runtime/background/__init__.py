"""``on_miss="background"``: worker processes compile the frames that have missed."""
