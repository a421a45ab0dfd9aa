#!/usr/bin/env bash
# Starts, stops or looks at qwen3.5-35b-a3b on all its nodes, over ssh. VIME_SSH replaces the command, as in 'ssh -l me'.
# Usage: cluster.sh start [--fresh] [--accept-changes] [--from-step N] [--detach] | stop [--now] | status
# Written by vime from the spec: change that and compile again, rather than this file.
set -euo pipefail

# Secrets travel on ssh's standard input, so no command line has them. This comes before any name is assigned.
VIME_EXPORTS="$(
	printf 'export RAY_AUTH_TOKEN=%q\n' "${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}"
	[[ -z ${VIME_DOCTOR_IGNORE:-} ]] || printf 'export VIME_DOCTOR_IGNORE=%q\n' "$VIME_DOCTOR_IGNORE"
)"
job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")" && pwd)"
nodes=(
	npu-01=10.0.0.1 npu-02=10.0.0.2
)

# The functions from here to `remotely` run on a node, where $folder is the job's folder and $node the node's name.

digest_of() {
	(cd -- "$1" && xargs cat -- <<<"$files" || true) 2>/dev/null | sha256sum | cut -c 1-16
}

# Uses the folder where it is, if the node sees the same files there. Otherwise it keeps a copy under ~/.vime.
find_folder() {
	state=$HOME/.vime/qwen3.5-35b-a3b-21000
	mkdir -p -- "$state" && chmod go-rw -- "$state"
	folder=$job_dir
	[[ $(digest_of "$folder") == "$digest" ]] || folder=$state/$digest
	if [[ ! -d $folder ]]; then
		mkdir -p -- "$folder.$node"
		base64 -d <<<"$archive" | tar -xz --no-same-owner -C "$folder.$node"
		mv -T -- "$folder.$node" "$folder" 2>/dev/null || rm -r -- "$folder.$node" # a node with the same home was first
	fi
}

with_secrets() {
	eval "$VIME_EXPORTS"
	exec "$@"
}

run_script() {
	(with_secrets bash "$folder/nodes/$node/$1" "${@:2}")
}

is_running() {
	! flock --shared --nonblock "$state/$node.lock" true
}

# In a session of its own, so that the job outlives the connection. The lock is held for as long as it runs.
start_node() {
	exec 9>"$state/$node.lock"
	flock --wait 5 9 || { echo "it is already running" && exit 1; }
	rm -f -- "$state/$node.code"
	# shellcheck disable=SC2016
	with_secrets setsid nohup bash -c 'bash "$@" 9>&-; echo $? >"$0"' "$state/$node.code" \
		"$folder/nodes/$node/docker.sh" "$@" >"$state/$node.log" 2>&1 &
}

# A script that has only just started does not listen for a stop yet, so it is asked until it has ended.
stop_node() {
	run_script stop.sh "$@"
	while sleep 0.5 && is_running; do run_script stop.sh "$@" >/dev/null; done
}

exit_as_it_did() {
	exit "$(cat -- "$state/$node.code" 2>/dev/null || echo 1)"
}

# Prints what the node's script prints, until it has ended or has printed the text that is given.
follow() {
	while is_running && ! { [[ -n $1 ]] && grep -q "$1" "$state/$node.log"; }; do sleep 0.5; done >/dev/null 2>&1 &
	tail --lines +1 --follow --pid $! -- "$state/$node.log"
	is_running || exit_as_it_did
}

describe() {
	[[ -e $state/$node.log ]] || { echo "not started by cluster.sh" && exit 1; }
	is_running && echo "running: $(tail --lines 1 -- "$state/$node.log")" && exit 0
	echo "ended: $(tail --lines 5 -- "$state/$node.log" | tac | sed '/^vime: /q' | tac)"
	exit_as_it_did
}

# remotely NAME=ADDRESS FUNCTION [WORD...]. ssh itself exits with 255.
remotely() {
	local node=${1%=*} ssh
	read -ra ssh <<<"${VIME_SSH:-ssh}"
	{
		declare -p VIME_EXPORTS job_dir node files digest archive
		declare -f
		printf '{ set -eu; find_folder; %s; } </dev/null\n' "$(printf '%q ' "${@:2}")"
	} | "${ssh[@]}" -T -o BatchMode=yes -o ConnectTimeout=15 -o ServerAliveInterval=15 "${1#*=}" 'bash -l -s'
	return "${PIPESTATUS[1]}"
}

# Calls a function on all nodes at once, and prints what each has said. It fails if any does, and lists those in $failed.
on_all() {
	local pids=() at code
	failed=
	for at in "${!nodes[@]}"; do
		{ remotely "${nodes[at]}" "$@" || exit; } >"$scratch/$at" 2>&1 &
		pids+=($!)
	done
	for at in "${!nodes[@]}"; do
		wait "${pids[at]}" && code=0 || code=$?
		((code != 255)) || echo "ssh to ${nodes[at]#*=} failed; it must log in without a question" >>"$scratch/$at"
		((code == 0)) || failed+=" ${nodes[at]%=*}"
		sed "s/^/${nodes[at]%=*}: /" "$scratch/$at"
	done
	[[ -z $failed ]]
}

fail() {
	echo "error: $1" >&2
	exit "${2:-1}"
}

start() {
	local flags=() word until='' code=0 answer=0 going_on="the job goes on; use cluster.sh status, or cluster.sh stop"
	for word in "$@"; do
		if [[ $word == --detach ]]; then until='^vime: starting Ray'; else flags+=("$word"); fi
	done
	on_all run_script docker.sh "${flags[@]}" --doctor || fail "nothing was started, since these are not ready:$failed"
	trap 'fail "interrupted, but $going_on" 130' INT
	if ! on_all start_node "${flags[@]}"; then
		local refused=$failed started=() # another start may be running on those that refused
		for word in "${nodes[@]}"; do [[ "$refused " == *" ${word%=*} "* ]] || started+=("$word"); done
		nodes=("${started[@]}")
		on_all stop_node --now || true
		fail "these could not be started, so the others were stopped:$refused"
	fi
	remotely "${nodes[0]}" follow "$until" || code=$?
	# However that connection has ended, only the head can say that the job has.
	remotely "${nodes[0]}" is_running || answer=$?
	case $answer:$code in
	0:0) echo "$going_on" ;;
	1:*)
		on_all stop_node >"$scratch/ending" || cat "$scratch/ending"
		remotely "${nodes[0]}" exit_as_it_did
		;;
	*) fail "the connection to the head is lost, but $going_on" 255 ;;
	esac
}

scratch="$(mktemp -d)"
trap 'rm -r -- "$scratch"' EXIT
files="$(sed -n 's/^    "\(.*\)": ".*/\1/p' "$job_dir/.vime-manifest.json")"
digest="$(digest_of "$job_dir")"
archive="$(tar -cz -C "$job_dir" -T - <<<"$files" | base64)"

case ${1:-}:$# in
start:*) start "${@:2}" ;;
stop:*) on_all stop_node "${@:2}" || fail "the job may still be running on:$failed" ;;
status:1) on_all describe ;;
*) fail "usage: cluster.sh start [launch.sh's flags] | stop [--now] | status" 2 ;;
esac
