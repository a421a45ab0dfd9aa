#!/usr/bin/env bash
# Written by vime from the spec. Stops moonlight-16b-a3b on local. Its steps and flags are in shared/stop.sh.
export VIME_NODE=local
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/stop.sh" "$@"
