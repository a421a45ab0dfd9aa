#!/usr/bin/env bash
# Tests a node with a miniature of tools, and writes a report into the working folder.
# Usage: rehearse.sh [--only PART] [--keep NAME] [--set KEY=VALUE] [--call-reward-url] [--replies FILE]
# Written by vime from the spec: change that and compile again, rather than this file.
set -euo pipefail

: "${VIME_NODE:?start the script of this name under nodes/ instead}"
job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd)"
exec bash "$job_dir/nodes/$VIME_NODE/launch.sh" --rehearse "$@"
