# shellcheck shell=bash disable=SC2034 # the scripts that source this use the variables
# The names, addresses and ways of failing that the cluster's scripts agree on.

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/borough
CLIENTS=$CACHE/clients
SERVERS=$CACHE/servers
DELIVERY=$CACHE/delivery
REGISTRY=$CACHE/registry
COMPILERS=$CACHE/compilers
PROGRAMS=$CACHE/programs
INGRESS=$CACHE/ingress
NEWER=$CACHE/newer
LAYERS=$CACHE/layers

# Each is in the zone of the same letter.
NODES=(node-a node-b)
declare -A NUMBER_OF=([node-a]=2 [node-b]=3)
node_ip() { echo "10.200.0.${NUMBER_OF[$1]}"; }
node_ip6() { echo "fd00:200::${NUMBER_OF[$1]}"; }
pod_cidr() { echo "10.244.${NUMBER_OF[$1]}.0/24"; }
pod_cidr6() { echo "fd00:244:0:${NUMBER_OF[$1]}::/64"; }

# The host of the control plane, DNS and the registries, where the tests run too. It is no node.
CONTROL_IP=10.200.0.1
CLUSTER_CIDR=10.244.0.0/16
SERVICE_CIDR=10.96.0.0/16
CONTROL_IP6=fd00:200::1
CLUSTER_CIDR6=fd00:244::/56
SERVICE_CIDR6=fd00:96::/112
API_SERVICE_IP=10.96.0.1
BUSYBOX_IMAGE=borough.test/busybox:1
PUBLIC_REGISTRY=$CONTROL_IP:5000
PRIVATE_REGISTRY=$CONTROL_IP:5001
REGISTRY_LOGIN=tester:open-sesame-7f3a
REPOSITORY=programs
PLATFORM="\"os\": \"linux\", \"architecture\": \"$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')\""
# The control host answers HTTP at port 8080 under this name, which is no name of the cluster's.
OUTSIDE_HOST=outside.test

# The link to the second cluster; see link.sh. These ranges are reserved for examples.
PUBLIC_PREFIX=192.0.2
MAIN_PUBLIC_IP=$PUBLIC_PREFIX.1
SECOND_PUBLIC_IP=$PUBLIC_PREFIX.2
MAIN_ADMIN_IP=203.0.113.1
SECOND_ADMIN_IP=203.0.113.2
# In the second cluster, NAME.N.public.test is the public address that ends in N.
PUBLIC_DOMAIN=public.test
ROUND_TRIP_MILLISECONDS=50
# The second cluster's state folder is the main one's with this ending.
SECOND_SUFFIX=.second
KUBECONFIG_FOR_MAIN=for-main.kubeconfig

CONTAINERD_SOCKET=/run/containerd/containerd.sock
# The control host has each node's /run in here.
NODE_RUN=/run/nodes
# A node mounts an empty folder over each, so that it neither sees nor changes the machine's.
PRIVATE_FOLDERS=(/var/log /var/lib/cni /var/lib/kubelet)

use_state() { # DIR
  STATE=$(realpath --canonicalize-missing -- "$1")
  # The path goes into YAML, TOML, JSON and mount options unescaped.
  [[ $STATE =~ ^[A-Za-z0-9._/-]+$ ]] ||
    fail "cannot keep a cluster in '$STATE'; set BOROUGH_CLUSTER_STATE to a path of letters, digits and ._-/"
  local folder
  for folder in /run "${PRIVATE_FOLDERS[@]}"; do
    [[ $STATE/ != "$folder"/* ]] || fail "the nodes cannot see $folder; set BOROUGH_CLUSTER_STATE to a folder elsewhere"
  done
  MARKER=$STATE/.borough-cluster
  PKI=$STATE/pki
  LOGS=$STATE/log
  AUDIT_LOG=$STATE/log/audit.jsonl
  # The API server is kept down for as long as this file exists.
  API_OUTAGE=$STATE/api-outage
  LINK_DELAY=$STATE/link-delay
  if is_second; then NODES=(node-a); fi
  export PATH=$CLIENTS/bin:$PATH:/usr/sbin:/sbin KUBECONFIG=$STATE/admin.kubeconfig
}

is_second() { [[ $STATE == *"$SECOND_SUFFIX" ]]; }

fail() {
  echo "error: $1" >&2
  exit 1
}

await() { # WHAT CMD...
  local what=$1 deadline=$((SECONDS + 120))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "waited two minutes for $what"
    sleep 0.25
  done
}
