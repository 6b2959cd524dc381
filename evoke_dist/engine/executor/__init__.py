"""Runs the steps that the scheduler plans: forward passes, CUDA graphs and sampling."""
