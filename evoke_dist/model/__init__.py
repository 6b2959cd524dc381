"""A compact Llama-family decoder, with its checkpoints and chat templates."""
