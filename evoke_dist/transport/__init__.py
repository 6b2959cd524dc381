"""How blocks and logs travel between an engine and a store."""
