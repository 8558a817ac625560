#!/usr/bin/env bash
# An enroot hook that brings requeue-bridge's client into a container.
#
# The agent switches it on for its own job through ENROOT_CONFIG_PATH. A site may also install it in
# /etc/enroot/hooks.d, where it does nothing for jobs without an agent.
set -euo pipefail
shopt -s nullglob

readonly root=/.requeue-bridge
readonly bundle=${REQUEUE_BRIDGE_KIT-}

[ -n "${bundle}" ] && [ -n "${REQUEUE_BRIDGE_SOCKET-}" ] || exit 0
# A job that was submitted from inside another inherits these variables.
[[ ",${REQUEUE_BRIDGE_JOB_IDS-}," == *",${SLURM_JOB_ID:-rehearsal},"* ]] || exit 0
# The site's copy of this hook has run already.
! grep -qF " ${root} " "${ENROOT_MOUNTS}" || exit 0
if [ ! -d "${bundle}" ]; then
    echo "requeue-bridge: this node cannot see the client bundle; give --state-dir a folder that all nodes share" >&2
    exit 1
fi

# As fstab spells a path.
escape() {
    local path=${1//\\/\\134}
    path=${path// /\\040}
    path=${path//$'\t'/\\011}
    printf '%s' "${path//$'\n'/\\012}"
}

# bind SOURCE TARGET OPTIONS. enroot leaves the mount points that it creates out of a saved image.
bind() {
    printf '%s %s none x-create=auto,bind,%s\n' "$(escape "$1")" "$(escape "$2")" "$3" >> "${ENROOT_MOUNTS}"
}

# The image's value of a variable, which wins over the job's.
image_value() {
    sed -n "s/^$1=//p" "${ENROOT_ENVIRON}" | tail -n 1
}

printf 'tmpfs %s tmpfs x-create=dir,mode=755\n' "${root}" >> "${ENROOT_MOUNTS}"
bind "${bundle}" "${root}/kit" ro
# At its own path, so that the paths in the ledger hold inside and outside.
bind "${REQUEUE_BRIDGE_RUN_FOLDER}" "${REQUEUE_BRIDGE_RUN_FOLDER}" rw
# Only the job's first node has the socket. --container-unshare=ipc hides its usual place.
socket_folder=${REQUEUE_BRIDGE_SOCKET%/*}
if [ -d "${socket_folder}" ]; then
    bind "${socket_folder}" "${root}/shm/${socket_folder##*/}" rw
fi

python_path=$(image_value PYTHONPATH)
python_path=${python_path:-${PYTHONPATH-}}
if [[ ${python_path} != *$'\n'* ]]; then
    printf 'PYTHONPATH=%s\n' "${python_path:+${python_path}:}${root}/kit/python" >> "${ENROOT_ENVIRON}"
fi
# For a command that sets or ignores PYTHONPATH.
for packages in "${ENROOT_ROOTFS}"/{*,usr/local,opt/*,opt/*/envs/*,*/envs/*,*/.venv,root/*}/lib/python3*/{site,dist}-packages; do
    bind "${bundle}/requeue-bridge.pth" "${packages#"${ENROOT_ROOTFS}"}/requeue-bridge.pth" ro,nofail,silent
done

path=$(image_value PATH)
if [ -n "${path}" ]; then
    printf 'PATH=%s\n' "${path}:${root}/kit/bin" >> "${ENROOT_ENVIRON}"
fi
# For a login shell, which resets PATH.
for command in bridge-requeue scontrol; do
    if [ ! -s "${ENROOT_ROOTFS}/usr/local/bin/${command}" ] && [ ! -s "${ENROOT_ROOTFS}/usr/bin/${command}" ]; then
        bind "${bundle}/bin/${command}" "/usr/local/bin/${command}" ro,nofail,silent
    fi
done
