# shellcheck shell=bash
# The container of qwen3-32b: its options, the checks of the host, and how it is run. The scripts beside it read this.
# Written by vime from the spec: change that and compile again, rather than this file.

container=vime-qwen3-32b-$VIME_NODE-21000
image=vime:0.2.0-a3
docker_args=(
	--rm --init --name "$container" --network host --shm-size 68719476736 --stop-timeout 3600
	--privileged
	--user "0:$(id -g)" # with the umask below, you can read and delete what root writes
)

problems=()
declare -A mounts=()
# The engine may see into a folder that you cannot.
is_present() {
	[[ -e $1 || $(LC_ALL=C stat -L -- "$1" 2>&1) == *denied ]]
}
# add_mount ro|rw PATH [INSIDE]. Unlike -v, --mount never creates its source. Its value is a line of CSV.
add_mount() {
	local source=$2 target=${3:-$2}
	is_present "$source" || problems+=("$source is missing on this host")
	mounts[$target]="type=bind,\"source=${source//\"/\"\"}\",\"target=${target//\"/\"\"}\""
	[[ $1 != ro ]] || mounts[$target]+=,readonly
}
# A model's files may be links that lead out of its folder, as they are in a Hugging Face cache.
mount_linked_files() {
	local link target
	while IFS= read -r -d '' link; do
		target="$(readlink -- "$1/$link")"
		[[ $target == /* ]] || target="$(realpath -ms -- "$2/$(dirname -- "$link")/$target")"
		[[ $target == "$2"/* ]] || add_mount ro "$(realpath -- "$1/$link")" "$target"
	done < <(find "$1/" -maxdepth 2 -type l -xtype f -printf '%P\0' 2>/dev/null)
}

# Ascend's devices and driver.
for device in /dev/davinci_manager /dev/devmm_svm /dev/hisi_hdc; do
	[[ -e $device ]] || problems+=("$device is missing on this host; is Ascend's driver loaded?")
	docker_args+=(--device "$device")
done
add_mount ro /usr/local/Ascend/driver
add_mount ro /usr/local/dcmi
add_mount ro /etc/ascend_install.info
[[ ! -e /etc/hccn.conf ]] || add_mount ro /etc/hccn.conf
if npu_smi="$(PATH=$PATH:/usr/local/bin:/usr/local/sbin command -v npu-smi)"; then
	add_mount ro "$npu_smi" /usr/local/bin/npu-smi
fi

# The job's own files.
add_mount ro "${job_dir:?}" /opt/vime-job
mount_linked_files /models/Qwen3-32B /models/Qwen3-32B
mount_linked_files /models/Qwen3-32B_torch_dist /models/Qwen3-32B_torch_dist

check_host() {
	# By name, so that no value is on a command line.
	for name in VIME_DOCTOR_IGNORE http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY; do
		[[ -z ${!name:-} ]] || docker_args+=(--env "$name")
	done

	if ! command -v docker >/dev/null; then
		problems+=("docker is not on PATH; install it, or set container: false")
	elif ! running="$(docker ps --all --quiet --filter "name=^${container//./\\.}$")"; then
		problems+=("the Docker engine does not answer; start it, or join the group that may use it")
	elif [[ -n $running ]]; then
		problems+=("qwen3-32b is already running on $VIME_NODE, in the container $container; its stop.sh stops it")
	elif ! docker image inspect "$image" >/dev/null 2>&1; then
		problems+=("the image $image is missing; docker load a saved copy, or in a checkout of vime, run: docker/build.sh a3")
	fi
	if [[ -n ${problems[*]} ]]; then
		printf 'error: %s\n' "${problems[@]}" >&2
		exit 1
	fi
}

add_command() {
	docker_args+=("${mounts[@]/#/--mount=}")
	# Docker forwards SIGHUP even under nohup, so `trap -p` copies this shell's handling of it into the container.
	docker_args+=(--entrypoint bash "$image" -c "$(trap -p HUP)"$'\n''umask 002 && exec bash "$@"' bash "/opt/vime-job/nodes/$VIME_NODE/launch.sh")
}

run_attached() {
	[[ ! -t 1 || ! -t 2 ]] || docker_args=(--tty "${docker_args[@]}")
	exec docker run "${docker_args[@]}"
}
