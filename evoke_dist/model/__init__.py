"""A compact Llama-family decoder, with its checkpoints, chat templates and sampling."""
