"""The planner's stages. Each is a function that takes blocks into the selection, the most needed first."""
