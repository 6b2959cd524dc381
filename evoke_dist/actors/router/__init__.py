"""The router actor: it keeps the other actors running, routes sessions to engines, runs jobs and serves inspection."""
