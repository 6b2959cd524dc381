"""Decides what a request sees of a session that exceeds its budget. It has no tensors and no awaits.

`planner.plan_view` is the entry point.
The stages propose blocks, `Selection` takes those that fit, and `layout` orders them.
"""
