# shellcheck shell=bash
# Makes the tests' images, and prints them in the format of `docker save`.

RUNTIME_PACKAGES=(base-files default-jre-headless nodejs python3 postgresql musl)
COMPILER_PACKAGES=(golang-go musl-dev)
APPS=$HERE/../../../tests/apps

# The machine's static busybox: most tests' app, and every pod's sandbox.
busybox_archive() {
  local work=$STATE/busybox
  install -d -m 755 "$work/root"
  add_busybox "$work/root"
  tar -C "$work/root" -cf "$work/layer.tar" .
  archive "$work" "$BUSYBOX_IMAGE"
}

# Java, Node, Python, Postgres and musl from Debian, with the programs of tests/apps.
runtimes_archive() {
  local recipe
  recipe=$(cat "${BASH_SOURCE[0]}" "$APPS"/* | sha256sum)
  if [[ ! -f $RUNTIMES/.made || $(<"$RUNTIMES/.made") != "$recipe" ]]; then
    echo "Making $RUNTIMES_IMAGE in $RUNTIMES" >&2
    rm -rf "$RUNTIMES"
    make_runtimes >&2
    echo "$recipe" >"$RUNTIMES/.made"
  fi
  archive "$RUNTIMES" "$RUNTIMES_IMAGE"
}

make_runtimes() {
  local root=$RUNTIMES/root tools=$RUNTIMES/tools musl
  musl=$(uname -m)-linux-musl
  apt-get update -qq
  unpack_debian "$root" "${RUNTIME_PACKAGES[@]}"
  unpack_debian "$tools" "${COMPILER_PACKAGES[@]}"
  # The largest parts that nothing here uses.
  rm -rf "$root"/usr/share/{doc,man,locale,i18n,perl} "$root"/usr/lib/*/{libLLVM*,libz3*,perl*} \
    "$root"/usr/lib/postgresql/*/lib/{bitcode,llvmjit*}
  add_busybox "$root"
  echo 'app:x:1000:1000::/tmp:/bin/sh' >"$root/etc/passwd"
  (cd "$root/usr/bin" && ln -sf ../lib/jvm/default-java/bin/java ../lib/postgresql/*/bin/* .)

  install -D -m 644 -t "$root/apps" "$APPS"/*
  GOCACHE=$tools/cache CGO_ENABLED=0 env -u GOROOT "$tools"/usr/lib/go-*/bin/go build -o "$root/apps/hop-go" "$APPS/hop.go"
  cc -nostdinc -isystem "$tools/usr/include/$musl" -nostdlib -o "$root/apps/hop-musl" "$APPS/hop.c" \
    "$tools/usr/lib/$musl/Scrt1.o" -L "$tools/lib/$musl" -L "$tools/usr/lib/$musl" -l:libc.so \
    "-Wl,--dynamic-linker=/lib/ld-musl-$(uname -m).so.1"
  tar -C "$root" -cf "$RUNTIMES/layer.tar" .
  rm -rf "$root" "$tools"
}

# With all that they depend on, and with nothing installed on this machine.
unpack_debian() { # FOLDER PACKAGE...
  local packages=$1.packages file
  install -d -m 755 "$1" "$packages/partial"
  apt-get install -qq -y --download-only --no-install-recommends -o APT::Sandbox::User=root \
    -o Dir::State::status=/dev/null -o "Dir::Cache::archives=$packages" "${@:2}"
  for file in "$packages"/*.deb; do
    dpkg-deb --fsys-tarfile "$file" | tar -C "$1" --keep-directory-symlink -x
  done
  rm -rf "$packages"
}

add_busybox() { # ROOT
  local applet
  install -d -m 1777 "$1/tmp"
  install -D -m 755 -t "$1/bin" "$(command -v busybox)"
  for applet in $(busybox --list); do
    [[ -e $1/bin/$applet ]] || ln -sf busybox "$1/bin/$applet"
  done
}

archive() { # FOLDER-WITH-LAYER TAG
  local layer
  layer=$(sha256sum "$1/layer.tar")
  cat >"$1/config.json" <<JSON
{"architecture": "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')", "os": "linux",
 "config": {"Cmd": ["sleep", "2147483647"], "Env": ["PATH=/bin:/usr/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:${layer%% *}"]}}
JSON
  cat >"$1/manifest.json" <<JSON
[{"Config": "config.json", "RepoTags": ["$2"], "Layers": ["layer.tar"]}]
JSON
  # ctr stops reading at the end mark, so padding after it could break the pipe.
  tar -C "$1" --blocking-factor 1 -c manifest.json config.json layer.tar
}
