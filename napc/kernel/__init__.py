"""The kernel IR, its builder from a schedule, and its passes."""
