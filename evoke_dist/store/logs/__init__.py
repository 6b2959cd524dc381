"""Session logs: the copies that one store keeps, and the protocol that replicates them."""
