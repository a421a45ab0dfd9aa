#!/usr/bin/env bash
# Unpacks Debian packages, with the dependencies that this machine lacks, into a folder, and prints its path.
# Nothing is installed and no service starts. The tests get their Docker engine and their Slurm this way.
# Usage, as root: tools/unpack_debian.sh PACKAGE...
set -euo pipefail

cache="${XDG_CACHE_HOME:-$HOME/.cache}/vime"
target="$cache/debian-$(echo "$@" | sha256sum | cut -c 1-12)"
mkdir -p "$cache"
exec 9>"$target.lock"
flock 9

if [[ ! -d $target ]]; then
	work="$(mktemp -d "$target.XXXXXX")"
	trap 'rm -rf "$work"' EXIT
	mkdir -p "$work/archives/partial" "$work/root"
	download() {
		apt-get install -qq --download-only --reinstall --no-install-recommends -o Debug::NoLocking=1 \
			-o APT::Sandbox::User=root -o Dir::Cache::archives="$work/archives" "$@" >&2
	}
	download "$@" || { apt-get update -qq >&2 && download "$@"; }
	for package in "$work"/archives/*.deb; do
		dpkg --extract "$package" "$work/root"
	done
	mv "$work/root" "$target"
fi
echo "$target"
