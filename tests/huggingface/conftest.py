import os

# `test_inside` runs those in a process of their own: with transformers on the path, all of Lightning's would slow down.
collect_ignore = [] if "TEST_TRANSFORMERS" in os.environ else ["inside"]
