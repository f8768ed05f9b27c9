#!/usr/bin/env bash
# The first process of the cluster's namespaces: prepares them and starts Kubernetes.
set -euo pipefail

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/settings.sh"
(($$ == 1)) || fail "this changes mounts and routes, so only \`cargo xtask cluster up\` may start it"
use_state "$1"
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/servers.sh"

start_but_for_outages() {
  while true; do
    start "$@"
    local server=$!
    until [[ -e $API_OUTAGE ]]; do sleep 0.5; done
    kill -KILL "$server"
    while [[ -e $API_OUTAGE ]]; do sleep 0.5; done
  done &
}

mount --make-rshared /
for folder in "${PRIVATE_FOLDERS[@]}"; do
  mkdir -p "$folder"
  mount -t tmpfs tmpfs "$folder"
done
# The kubelet rewrites these machine-wide settings unless they seem to hold its values already.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=${setting%=*}
  [[ -e /proc/sys/$file ]] || continue
  echo "${setting#*=}" >"/run/${file##*/}"
  mount --bind "/run/${file##*/}" "/proc/sys/$file"
done

ip link set lo up
ip link add node0 type bridge
ip address add "$NODE_IP/24" dev node0
ip address add "$NODE_IP6/64" dev node0 nodad
ip link set node0 up
ip route add "$SERVICE_CIDR6" dev node0
ip route add "$SERVICE_CIDR" dev node0
sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
sysctl -qw net.bridge.bridge-nf-call-{ip,ip6}tables=1 || fail "Services need bridge filtering; run \`modprobe br_netfilter\`"

# The servers are written in Go. This trades a few hundred megabytes for less time in its collector.
export GOGC=400

start containerd --config "$STATE/containerd.toml"
for registry in public private; do
  PATH=$PATH:$REGISTRY/usr/bin start docker-registry serve "$STATE/registry-$registry.yaml"
done
start busybox httpd -f -p "$NODE_IP:8080" -h "$STATE/outside"
start "${ETCD[@]}"
start_but_for_outages "${API_SERVER[@]}" --enable-priority-and-fairness=false
await "the API server" kubectl get --raw /readyz
# The tests make their users with CertificateSigningRequests. With no Lease to lose, this outlives an
# outage of the API server, and after the usual grace would take the node and all its pods for dead.
start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
  --node-monitor-grace-period 5m \
  --root-ca-file "$PKI/ca.crt" --service-account-private-key-file "$PKI/service-accounts.key" \
  --cluster-signing-cert-file "$PKI/ca.crt" --cluster-signing-key-file "$PKI/ca.key"
start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
start kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override node --cluster-cidr "$POD_CIDR,$POD_CIDR6" \
  --conntrack-max-per-core 0
start coredns -conf "$STATE/Corefile"
start kubelet --kubeconfig "$KUBECONFIG" --config "$STATE/kubelet.yaml" --hostname-override node \
  --node-ip "$NODE_IP,$NODE_IP6"
wait
