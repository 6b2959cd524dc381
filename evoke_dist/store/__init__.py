"""The warm and cold tiers, the session logs, and the client that engines reach them with."""
