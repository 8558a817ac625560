"""The parts of a rank's state that a framework's own checkpoint lacks, and digests of them."""
