"""From a batch to a move of the parameters: the objective, with its losses and prior, then the optimizers."""
