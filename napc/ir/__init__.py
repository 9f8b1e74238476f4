"""The intermediate representation, and the passes from a network to an optimised program."""
