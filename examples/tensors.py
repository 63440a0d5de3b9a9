"""Store gradients while training, then find the step at which they exploded.

Usage: python examples/tensors.py [DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np

from tune_loggers import Mode, TensorReader, TensorWriter

if __name__ == "__main__":
    logdir = Path(sys.argv[1] if len(sys.argv) > 1 else "runs", "debugging")
    weights = np.ones((4, 4), np.float32)
    with TensorWriter(logdir, histograms=True) as writer:
        for step in range(30):
            gradient = 2 * weights
            writer.write_tensor("dense/gradient", gradient, step, Mode.TRAIN)
            weights = weights - (0.1 if step < 10 else 2.0) * gradient  # a schedule gone wrong

    reader = TensorReader(logdir)
    steps = reader.steps("dense/gradient", Mode.TRAIN)
    exploded = next(step for step in steps if np.abs(reader.value("dense/gradient", step, Mode.TRAIN)).max() > 100)
    print(f"The gradient passed 100 at step {exploded}")
    print(f"The logs are in {logdir}")
