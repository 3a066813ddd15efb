"""The surrogate model and the acquisition function that pre-screen offspring."""
