"""What only the service's own parts send each other. evoke_client.api has what clients send."""
