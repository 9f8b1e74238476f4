import sys

from benchmarks.cpu.command import main

sys.exit(main())
