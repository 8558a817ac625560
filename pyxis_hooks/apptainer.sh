#!/bin/sh
# Apptainer reads this inside the container, after the image's own environment. Last in each path, so that
# the image's own commands and packages win.
export PYTHONPATH="${PYTHONPATH:+${PYTHONPATH}:}/.requeue-bridge/kit/python"
export PATH="${PATH}:/.requeue-bridge/kit/bin"
