#!/usr/bin/env bash
# Tests a node with a miniature of qwen3.5-35b-a3b, in the job's container, and writes a report into the working folder.
# Usage: rehearse.sh [--only PART] [--keep NAME] [--set KEY=VALUE] [--call-reward-url]
# Written by vime from the spec: change that and compile again, rather than this file.
set -euo pipefail

: "${VIME_NODE:?start the script of this name under nodes/ instead}"
job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd)"
if [[ " $* " =~ \ (-o|--output|--keep[\ =](/|\.\.)) ]]; then
	echo "error: the container can write only into the working folder; give --keep a plain name, and leave out -o" >&2
	exit 2
fi
# shellcheck source-path=SCRIPTDIR source=container.sh
source "$job_dir/shared/container.sh"
! is_present /models/Qwen3.5-35B-A3B || add_mount ro /models/Qwen3.5-35B-A3B
! is_present /data/dapo-math-17k/dapo-math-17k.jsonl || add_mount ro /data/dapo-math-17k/dapo-math-17k.jsonl
add_mount rw "$PWD" /opt/vime-report
check_host

add_command
docker_args+=(--rehearse --output /opt/vime-report "$@")
run_attached
