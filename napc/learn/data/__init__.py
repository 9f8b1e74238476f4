"""From files and arrays to the batch of each update: sources, then dataset, then degrade and feed."""
