#!/bin/sh
# Mounted into the container as `bridge-requeue` and as `scontrol`; runs the client with the image's Python.
module=cli
if [ "${0##*/}" = scontrol ]; then
    module=scontrol
    # A real scontrol that the user has mounted comes first.
    set -f
    IFS=:
    for folder in ${PATH}; do
        case ${folder} in /usr/local/bin | /.requeue-bridge/*) continue ;; esac
        if [ -x "${folder}/scontrol" ] && [ "${folder}/scontrol" != "$0" ]; then
            exec "${folder}/scontrol" "$@"
        fi
    done
fi
if ! python=$(command -v python3 || command -v python); then
    echo "${0##*/}: needs Python 3.9 or later, and none is on PATH; without one, use the agent's --notify-signal" >&2
    exit 69
fi
exec "${python}" -c "import sys; sys.path[0] = '/.requeue-bridge/kit/python'
from bridge_client.${module} import main; sys.exit(main())" "$@"
