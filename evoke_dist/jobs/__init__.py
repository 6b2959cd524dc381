"""Long-context jobs: what one is, how it is kept in the store pool, and the board that runs them."""
