#!/bin/bash
# Apptainer and SingularityCE read this inside the container, after the image's own environment. Last in each path, so that
# the image's own commands and packages win.
if [ ! -f /.singularity.d/env/99-base.sh ]; then
    # In a bare folder they would have done this themselves, had they not found this script.
    # shellcheck source=/dev/null
    if [ -z "${__singularity_cmd__-}" ]; then . /.inject-apptainer-env.sh; else . /.inject-singularity-env.sh; fi
fi
export PATH="${PATH:-$(fixpath)}:/.requeue-bridge/kit/bin"
# They have put the job's variables aside, and bring back only those that stay unset. The job's own
# PYTHONPATH names the client bundle already.
# Not `case`: in SingularityCE 3 no pattern matches a text of several lines.
if [ -n "${PYTHONPATH-}" ] || ! [[ ${__exported_env__-} =~ PYTHONPATH=.*/.requeue-bridge/kit/python ]]; then
    export PYTHONPATH="${PYTHONPATH:+${PYTHONPATH}:}/.requeue-bridge/kit/python"
fi
