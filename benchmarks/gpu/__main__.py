import signal
import sys

from benchmarks.gpu.command import main

# Each part is a process group of its own, which only this process can end.
for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(ending, lambda number, _: sys.exit(128 + number))
sys.exit(main())
