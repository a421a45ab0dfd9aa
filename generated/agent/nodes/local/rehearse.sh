#!/usr/bin/env bash
# Tests local with a miniature of agent, and writes a report into the working folder.
# Usage: rehearse.sh [--only PART] [--keep NAME] [--set KEY=VALUE] [--call-reward-url]
# Written by vime 0.1.0: change the spec and compile again, rather than this file.
set -euo pipefail

job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../.." && pwd)"
exec bash "$job_dir/nodes/local/launch.sh" --rehearse "$@"
