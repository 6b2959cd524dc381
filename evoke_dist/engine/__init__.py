"""Inference on one device. engine.py is the way in, and scheduler/scheduler.py is the loop that runs every request."""
