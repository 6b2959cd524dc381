"""One module for each API. A dialect only translates: requests into chat.py's types, and its events into JSON."""
