"""Pictures of a network: its pyramid, its weights, and what it does with an input. Each is an RGB array."""
