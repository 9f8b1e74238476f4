import sys

from napc.cli import main

sys.exit(main())
