#!/usr/bin/env bash
# A Kubernetes of one node, in the working folder. kubernetes.py starts it in new network, mount and process namespaces.
set -euo pipefail
[[ $$ == 1 && -z $(ip route) ]]
ip link set lo up

# A kubelet writes to fixed paths, and to any of the kernel's settings that differs from what it wants.
for folder in /var/lib /var/log /run; do mount -t tmpfs none "$folder"; done
mount --bind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
	kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
	echo "${setting#*=}" >"/run/${setting##*/}"
	mount --bind "/run/${setting##*/}" "/proc/sys/${setting%=*}"
done

retry() {
	until "$@" >/dev/null 2>&1; do sleep 0.5; done
}

etcd --data-dir etcd --unsafe-no-fsync >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
	--endpoint-reconciler-type none --cert-dir certs --token-auth-file tokens.csv --authorization-mode RBAC \
	--service-cluster-ip-range 10.96.0.0/24 --service-account-issuer https://127.0.0.1 \
	--service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
	--kubelet-preferred-address-types InternalIP,Hostname >api.log 2>&1 &
containerd --config containerd.toml >containerd.log 2>&1 &
retry kubectl get --raw /readyz
retry ctr --namespace k8s.io images import image.tar

for program in kube-controller-manager kube-scheduler; do
	"$program" --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 >"$program.log" 2>&1 &
done
kubelet --config kubelet.json --kubeconfig "$KUBECONFIG" --root-dir /var/lib/kubelet --cert-dir kubelet-certs \
	--hostname-override 127.0.0.1 >kubelet.log 2>&1 &
retry kubectl wait --for condition=Ready node/127.0.0.1 --timeout 1s
retry kubectl get serviceaccount default
touch ready
wait
