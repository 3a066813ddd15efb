"""The trainer, its losses, optimizers and checkpoints, the PyTorch evaluator and full trainings."""
