"""`evoke bench context`: what stands in the prompt, beside truncation and plain search. It needs no capable model."""
