"""The mixture as a probability distribution."""
