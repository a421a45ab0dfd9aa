#!/usr/bin/env bash
# Stops tools on one node, and nothing else. The job first saves its last whole step.
# Usage: stop.sh [--now], where --now saves nothing more
# Written by vime from the spec: change that and compile again, rather than this file.
set -euo pipefail

: "${VIME_NODE:?start the script of this name under nodes/ instead}"
job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd)"
if ! command -v vime >/dev/null; then
	echo "error: vime is not on PATH; activate the environment that has vime[runtime]" >&2
	exit 1
fi
exec vime supervisor stop --job "$job_dir/job.json" --node "$VIME_NODE" "$@"
