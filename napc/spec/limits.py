"""Bounds far above real use, so that an absurd spec is refused before it costs time or memory."""

FILE_BYTES = 8 * 2**20
NODES = 1_000_000  # values in a spec, once aliases are expanded
NESTING = 32  # lists and mappings inside each other
NAME = 128  # characters
EXPRESSION = 4096  # characters
EXPRESSION_DEPTH = 200  # operations inside each other
NUMBER = 3.4028234663852886e38  # the largest float32

SIZE = 65_536  # pixels a side
STEPS = 100_000
SCALE = 2**24
REPEAT = 24
LAYERS = 256  # this and the next two count every copy that `repeat` makes
FEATURES = 4096
PROJECTIONS = 16_384
SOURCES = 1024  # of one projection
COUNT = 16_384  # channels of a feature
WINDOW = 1024  # taps a side, where the window is written
# A maximum is compiled to one term for each channel, and for each row and column of a window.
POOL = 64  # taps a side
CHANNEL_MAX = 256  # channels of a feature whose transfer takes their maximum
STENCIL = 255  # taps a side
OFFSET = 65_536
TIES = 32  # projections that take their weights from one another in a row
VALUES = 2**28  # weights, biases, gains and initial activities in the whole network

ERRORS = 100  # reported by one run
