"""Prepares one part of one task's data: `prepare.py SEED PART [SECONDS]`."""

import json
import random
import sys
import time
from pathlib import Path

seed, part, seconds = *map(int, sys.argv[1:3]), float(sys.argv[3]) if sys.argv[3:] else 0
time.sleep(seconds / 3)  # in place of a large data set
generator = random.Random(f"{seed} {part}")
Path(f"data-{seed}-{part}.json").write_text(json.dumps([generator.uniform(-3, 3) for _ in range(40)]))
print(f"prepared part {part}")
