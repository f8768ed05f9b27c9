#!/usr/bin/env bash
# Runs the benchmark's driver beside a real API server, in network, mount and PID namespaces of its
# own with no route out. Whatever was started there ends with the driver. `cargo xtask bench` calls this.
# shellcheck source-path=SCRIPTDIR
set -euo pipefail

HERE=$(dirname "$(readlink -f "$0")")
source "$HERE/settings.sh"
source "$HERE/tools.sh"
source "$HERE/configure.sh"
source "$HERE/layers.sh"

PEERS=$CACHE/peers
PEER_PACKAGES=(haproxy nginx libnginx-mod-stream golang-cfssl wrk nghttp2-client nghttp2-server iperf3)

# Installing them would start servers on this machine.
unpack_peers() {
  local receipt=$PEERS/.unpacked package
  [[ -f $receipt && $(<"$receipt") == "${PEER_PACKAGES[*]}" ]] && return
  echo "Unpacking ${PEER_PACKAGES[*]} into $PEERS" >&2
  rm -rf "$PEERS"
  mkdir -p "$PEERS/debs/partial"
  apt-get update -qq
  apt-get install -qq -y --no-install-recommends --reinstall --download-only \
    -o Dir::Cache::archives="$PEERS/debs" -o APT::Sandbox::User=root "${PEER_PACKAGES[@]}" >&2
  for package in "$PEERS"/debs/*.deb; do dpkg-deb --extract "$package" "$PEERS"; done
  echo "${PEER_PACKAGES[*]}" >"$receipt"
}

prepare() {
  mkdir -p "$PKI" "$STATE"/{log,serviceaccount}
  make_keys
  configure_api
  certificate peer /CN=peer -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -addext basicConstraints=CA:FALSE \
    -addext subjectAltName=DNS:peer
  cat "$PKI"/peer.{crt,key} >"$PKI/peer.pem"
  echo "127.0.0.1 localhost" >"$STATE/hosts"
  printf 'nameserver %s\nsearch path.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5\n' \
    "$CONTROL_IP" >"$STATE/resolv.conf"
}

enter() { # DRIVER ARGUMENT...
  source "$HERE/servers.sh"
  mount --bind "$STATE/hosts" /etc/hosts
  mount --bind "$STATE/resolv.conf" /etc/resolv.conf
  mount -t tmpfs tmpfs /run
  mkdir -p /run/borough /run/secrets/kubernetes.io
  ln -s "$STATE/serviceaccount" /run/secrets/kubernetes.io
  ip link set lo up
  ip link add node0 type bridge
  ip address add "$CONTROL_IP/24" dev node0
  ip link set node0 up
  ulimit -n "$(ulimit -Hn)"
  start "${ETCD[@]}"
  start "${API_SERVER[@]}"
  await "the API server" kubectl get --raw /readyz

  local libraries
  libraries=$(uname -m)-linux-gnu
  PATH=$PEERS/usr/sbin:$PEERS/usr/bin:$PATH LD_LIBRARY_PATH=$PEERS/usr/lib/$libraries:$PEERS/lib/$libraries \
    "$@" --state "$STATE" --peers "$PEERS" --node "$CONTROL_IP" --go-server "$STATE/go-server" \
    --delay-line "$HERE/controllers/delay_line.py"
}

((EUID == 0)) || fail "the benchmark makes network namespaces, so it needs root"
use_state "$1"
if (($$ == 1)); then
  enter "${@:2}"
else
  command -v apt-get >/dev/null || fail "apt-get is missing; the benchmark's peers come from Debian"
  install_tools
  unpack_peers
  command -v valgrind >/dev/null || apt-get install -qq -y --no-install-recommends valgrind >&2
  prepare
  install_compilers
  go_build -o "$STATE/go-server" "$HERE/../../bench/server.go"
  exec unshare --net --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
