#!/bin/bash -p
# Stands in front of srun and sbatch in the batch script, and then becomes the real one.
#
# With --export=ALL,NAME=VALUE, Slurm lets a variable that is already set win over VALUE. So one that only the agent
# has set must give way. And a step gets the client even where the script has replaced PYTHONPATH.
PATH=:${PATH}:
PATH=${PATH//":${0%/*}:"/:}
PATH=${PATH#:}
PATH=${PATH%:}
_rb_client=${REQUEUE_BRIDGE_CLIENT_PATH-} _rb_before=
for _rb_word; do
    [[ ${_rb_before} == --export ]] && _rb_word=--export=${_rb_word}
    _rb_before=${_rb_word}
    [[ ${_rb_word} == --export=* ]] || continue
    IFS=, read -ra _rb_items <<<"${_rb_word#*=}"
    for _rb_item in "${_rb_items[@]}"; do
        case ${_rb_item} in
            PYTHONPATH=*) [[ ${PYTHONPATH:-${_rb_client}} == "${_rb_client}" ]] ;;
            ?*=*) [[ " ${REQUEUE_BRIDGE_ADDED-} " == *" ${_rb_item%%=*} "* ]] ;;
            *) false ;;
        esac && export "${_rb_item?}"
    done
done
if [[ ${0##*/} == srun && ${_rb_client} && :${PYTHONPATH-}: != *":${_rb_client}:"* ]]; then
    export PYTHONPATH=${PYTHONPATH:+${PYTHONPATH}:}${_rb_client}
fi
exec "${0##*/}" "$@"
