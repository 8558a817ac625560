"""The release, and the revision of what the agent and its client share."""

VERSION = "0.1.0"
# A loop runs only under an agent of the same revision. Raise it with any change to `files`, or to what a call means.
REVISION = 2
OTHER_RELEASE = (
    "the requeue-bridge that is installed for this Python is not of the agent's release; "
    "uninstall it there, or install the same release as the agent's, and start the job again"
)
