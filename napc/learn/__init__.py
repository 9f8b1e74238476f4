"""Training: `trainer.train` reads the recipe and the data, and `loop.Loop` makes the updates."""
