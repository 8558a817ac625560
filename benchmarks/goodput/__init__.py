"""One schedule of faults on a real cluster, against requeue-bridge and against what people use without it."""
