# shellcheck shell=bash
# The tests' images: their layers, and the entrypoints that they keep.

# Most tests' app, and every pod's sandbox, in the format of `docker save`.
busybox_archive() {
  local work=$STATE/busybox
  mkdir -p "$work"
  cp "$(layer_file busybox)" "$work"
  image_config "" "$SLEEP" busybox >"$work/config.json"
  cat >"$work/manifest.json" <<JSON
[{"Config": "config.json", "RepoTags": ["$BUSYBOX_IMAGE"], "Layers": ["layer.tar"]}]
JSON
  tar -C "$work" -c manifest.json config.json layer.tar
}

SLEEP='"Cmd": ["sleep", "2147483647"]'
AGENT='"Entrypoint": ["sh", "/apps/agent.sh"], "Cmd": ["serve"]'
POSTGRES='"Entrypoint": ["sh", "/apps/postgres.sh"], "Cmd": ["postgres"]'

# Some have an entrypoint, some a command and some both, and some are scripts, as with real images.
# The large layer is always the lowest, so that a node unpacks it once.
push_images() {
  push runtimes "" "$SLEEP" debian apps
  push shell "" "$AGENT" debian apps
  push python "" '"Cmd": ["python3", "/apps/hop.py"]' debian apps
  push musl "" '"Entrypoint": ["./hop-musl"], "WorkingDir": "/apps"' debian apps
  push go "" '"Entrypoint": ["/apps/hop-go"]' apps
  push redis "" '"Entrypoint": ["redis-server"], "Cmd": ["--protected-mode", "no", "--save", ""]' debian apps
  push nginx "" '"Entrypoint": ["sh", "/apps/nginx.sh"]' debian apps
  push opinionated ', "LD_PRELOAD=libanl.so.1", "HTTP_PROXY=http://own-proxy:8888"' "$AGENT" debian apps preload
  push setuid "" "$AGENT" debian apps setuid
  push_private go "" '"Entrypoint": ["/apps/hop-go"]' apps
}

# Only the long tests run these.
push_more_images() {
  push repeat "" '"Entrypoint": ["sh", "/apps/repeat.sh"], "Cmd": ["false"]' debian apps etcd
  push probe "" '"Entrypoint": ["python3", "/apps/probe.py"]' debian apps
  push node "" '"Entrypoint": ["node"], "Cmd": ["hop.js"], "WorkingDir": "/apps"' debian apps
  push java "" '"Entrypoint": ["java", "-XX:TieredStopAtLevel=1", "/apps/Hop.java"]' debian apps
  push dotnet "" '"Entrypoint": ["/usr/lib/dotnet/dotnet", "/apps/Hop.dll"]' debian apps dotnet
  push go-pie "" '"Entrypoint": ["/apps/hop-go-pie"]' debian apps pie
  push caddy "" '"Cmd": ["caddy", "run", "--config", "/apps/Caddyfile"]' debian apps caddy
  push traefik "" '"Entrypoint": ["traefik"]' debian apps traefik
  push etcd "" '"Cmd": ["/usr/bin/etcd"]' etcd
  push prometheus "" '"Entrypoint": ["/usr/bin/prometheus"],
    "Cmd": ["--config.file=/config/prometheus.yml", "--storage.tsdb.path=/data"]' prometheus
  push postgres "" "$POSTGRES" debian apps
  push nginx-stream "" "$SLEEP" debian stream
  push nginx-mainline "" "$SLEEP" debian mainline
  push haproxy "" "$SLEEP" haproxy
  push key-exchange "" "$SLEEP" busybox key_exchange
}

push_second_clusters_images() {
  push runtimes "" "$SLEEP" debian apps
  push postgres "" "$POSTGRES" debian apps
}

image_config() { # MORE-VARIABLES FIELDS LAYER...
  local layer digests=()
  for layer in "${@:3}"; do digests+=("\"$(layer_digest "$layer")\""); done
  cat <<JSON
{$PLATFORM, "config": {"Env": ["PATH=/bin:/usr/bin"$1], $2},
 "rootfs": {"type": "layers", "diff_ids": [$(with_commas "${digests[@]}")]}}
JSON
}

with_commas() {
  local IFS=,
  echo "$*"
}
