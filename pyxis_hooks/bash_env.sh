# shellcheck shell=bash
# bash reads this before a batch script that may set PYTHONPATH. Before each command, it puts the client back at its end.
__requeue_bridge_path() {
    # Not in the middle of another file, which may still need the value that it has set.
    [[ " ${FUNCNAME[*]} " == *" source "* ]] && return 0
    if [[ :${PYTHONPATH-}: != *":${REQUEUE_BRIDGE_CLIENT_PATH-}:"* && ${REQUEUE_BRIDGE_CLIENT_PATH-} ]]; then
        export PYTHONPATH=${PYTHONPATH:+${PYTHONPATH}:}${REQUEUE_BRIDGE_CLIENT_PATH}
    fi
}
# The argument keeps the script's $_, and the redirection keeps this out of `set -x`.
trap '{ __requeue_bridge_path "$_"; } 2>/dev/null' DEBUG
if [[ ${REQUEUE_BRIDGE_PATH_GUARD-} == everywhere ]]; then set -T; fi
unset REQUEUE_BRIDGE_PATH_GUARD

# What the script starts gets the user's own file, or none.
unset BASH_ENV
if [[ ${REQUEUE_BRIDGE_BASH_ENV-} ]]; then
    export BASH_ENV=${REQUEUE_BRIDGE_BASH_ENV}
    # shellcheck source=/dev/null
    if [[ -r ${BASH_ENV} ]]; then . "${BASH_ENV}"; fi
fi
