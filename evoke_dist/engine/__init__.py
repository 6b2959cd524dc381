"""One device's inference: the hot page pool, sessions, and the turns that run over them."""
