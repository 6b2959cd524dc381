"""What a process reports about itself: events, counters and the machine's resources."""
