#!/usr/bin/env bash
# Stops agent on local, and nothing else. The job first saves its last whole step.
# Usage: stop.sh [--now], where --now saves nothing more
# Written by vime 0.1.0: change the spec and compile again, rather than this file.
set -euo pipefail

job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../.." && pwd)"
if ! command -v vime >/dev/null; then
	echo "error: vime is not on PATH; activate the environment that has vime[runtime]" >&2
	exit 1
fi
exec vime supervisor stop --job "$job_dir/job.json" --node local "$@"
