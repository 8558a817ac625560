"""The benchmarks and the fault campaign. Both run on the tests' rig."""
