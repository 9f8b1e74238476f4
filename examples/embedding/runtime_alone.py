"""Steps through a synthetic video of a moving square, with the runtime and without the compiler.

napc compile examples/embedding/motion.yaml -o build/motion-bundle
python examples/embedding/runtime_alone.py build/motion-bundle
"""

import sys

import numpy as np

import napc_runtime

net = napc_runtime.load(sys.argv[1])
stream = net.stream()
for t in range(5):
    frame = np.zeros(net.size, np.float32)
    frame[10:12, 6 * t : 6 * t + 2] = t > 0
    motion = stream.step({"video": frame})["motion"][0, 0]
    row, column = np.unravel_index(motion.argmax(), motion.shape)
    print(f"frame {t}: motion {motion.max():.2f} at row {row}, column {column}")
