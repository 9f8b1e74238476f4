import os
from pathlib import Path

# The tests keep their kernels apart from the user's, but between runs, since building them takes most of the time.
os.environ.setdefault("NAPC_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "test-cache"))
