"""Every decision about how a program runs, as data that prints."""
