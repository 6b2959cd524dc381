"""A session's data: its messages, its log, and the transcript that replaying the log gives."""
