"""Schedules for CUDA. `schedule.py` makes one, and `machine.py` holds the numbers that it rests on."""
