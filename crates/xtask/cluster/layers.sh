# shellcheck shell=bash
# Makes the layers of the tests' images. Each is kept in the cache until what it is made from changes.

RUNTIME_PACKAGES=(base-files default-jre-headless nodejs python3 postgresql musl redis-server nginx curl
  netcat-openbsd)
COMPILER_PACKAGES=(golang-go musl-dev)
# Debian's Prometheus cannot ask Kubernetes for pods. The two .NET packages need the same runtime.
PROGRAM_PACKAGES=(caddy=2 prometheus=2 dotnet-sdk=10.0.100 dotnet-aspnetcore=10.0.0)
INGRESS_PACKAGES=(traefik=3.7)
# Debian's Go has no ML-KEM, and its nginx cannot read the TLVs of the PROXY protocol.
NEWER_PACKAGES=(go-nocgo=1.26 nginx=1.31)
APPS=$HERE/../../../tests/apps

make_layers() {
  install_compilers
  layer busybox "$(sha256sum "$(command -v busybox)")"
  layer debian "${RUNTIME_PACKAGES[*]}"
  layer apps "$(cat "$APPS"/*)"
  layer preload ""
  layer setuid "$(layer_digest debian)"
}

# Only the long tests need these.
make_more_layers() {
  install_conda_packages "$PROGRAMS" "${PROGRAM_PACKAGES[@]}"
  layer caddy "${PROGRAM_PACKAGES[*]}"
  layer prometheus "${PROGRAM_PACKAGES[*]}"
  layer etcd "${SERVER_PACKAGES[*]}"
  layer dotnet "${PROGRAM_PACKAGES[*]} $(<"$APPS/Hop.cs")"
  install_conda_packages "$INGRESS" "${INGRESS_PACKAGES[@]}"
  layer traefik "${INGRESS_PACKAGES[*]}"
  layer pie "$(<"$APPS/hop.go")"
  layer stream "$(layer_digest debian)"
  install_conda_packages "$NEWER" "${NEWER_PACKAGES[@]}"
  layer key_exchange "${NEWER_PACKAGES[*]} $(<"$APPS/key_exchange.go")"
  layer mainline "${NEWER_PACKAGES[*]}"
  layer haproxy ""
}

# Packs what `fill_NAME` puts in a folder.
layer() { # NAME INPUTS
  local folder=$LAYERS/$1 recipe digest
  recipe=$({ declare -f "fill_$1" && echo "$2"; } | sha256sum)
  [[ -f $folder/recipe && $(<"$folder/recipe") == "$recipe" ]] && return
  echo "Making the layer $1 in $folder" >&2
  rm -rf "$folder"
  # A layer may hold a setuid program, which this machine's other users must not reach.
  install -d -m 700 "$folder"
  install -d -m 755 "$folder/root"
  "fill_$1" "$folder/root" >&2
  tar -C "$folder/root" -cf "$folder/layer.tar" .
  rm -rf "$folder/root"
  digest=$(openssl dgst -sha256 -r "$folder/layer.tar")
  echo "sha256:${digest%% *}" >"$folder/digest"
  echo "$recipe" >"$folder/recipe"
}

layer_file() { echo "$LAYERS/$1/layer.tar"; }
layer_digest() { cat "$LAYERS/$1/digest"; }

# The machine's static busybox.
fill_busybox() {
  local applet
  install -d -m 1777 "$1/tmp"
  install -D -m 755 -t "$1/bin" "$(command -v busybox)"
  for applet in $(busybox --list); do
    [[ -e $1/bin/$applet ]] || ln -sf busybox "$1/bin/$applet"
  done
}

fill_debian() {
  unpack_debian "$1" "${RUNTIME_PACKAGES[@]}"
  # The largest parts that nothing here uses.
  rm -rf "$1"/usr/share/{doc,man,locale,i18n,perl} "$1"/usr/lib/*/{libLLVM*,libz3*,perl*} \
    "$1"/usr/lib/postgresql/*/lib/{bitcode,llvmjit*}
  fill_busybox "$1"
  echo 'app:x:1000:1000::/tmp:/bin/sh' >"$1/etc/passwd"
  (cd "$1/usr/bin" && ln -sf ../lib/jvm/default-java/bin/java ../lib/postgresql/*/bin/* .)
}

# The programs of tests/apps.
fill_apps() {
  local musl
  musl=$(uname -m)-linux-musl
  install -D -m 644 -t "$1/apps" "$APPS"/*
  go_build -o "$1/apps/hop-go" "$APPS/hop.go"
  cc -nostdinc -isystem "$COMPILERS/usr/include/$musl" -nostdlib -o "$1/apps/hop-musl" "$APPS/hop.c" \
    "$COMPILERS/usr/lib/$musl/Scrt1.o" -L "$COMPILERS/lib/$musl" -L "$COMPILERS/usr/lib/$musl" -l:libc.so \
    "-Wl,--dynamic-linker=/lib/ld-musl-$(uname -m).so.1"
}

fill_pie() {
  install -d -m 755 "$1/apps"
  go_build -o "$1/apps/hop-go-pie" -buildmode=pie "$APPS/hop.go"
}

# nginx's module for TCP, which can route TLS by its name.
fill_stream() {
  apt-get update -qq
  (cd "$1" && apt-get download -qq -o APT::Sandbox::User=root libnginx-mod-stream)
  dpkg-deb --fsys-tarfile "$1"/*.deb | tar -C "$1" -x ./usr/lib/nginx
  rm "$1"/*.deb
}

fill_key_exchange() {
  install -d -m 755 "$1/apps"
  GOCACHE=$NEWER/cache CGO_ENABLED=0 env -u GOROOT "$NEWER/bin/go" build -o "$1/apps/key-exchange" \
    "$APPS/key_exchange.go"
}

# conda-forge's nginx, with those of its libraries that come from there.
fill_mainline() {
  install -D -m 755 -t "$1/opt/nginx/sbin" "$NEWER/sbin/nginx"
  ldd "$NEWER/sbin/nginx" | awk '$3 ~ /\/sbin\/\.\.\/lib\// { print $3 }' |
    xargs install -D -m 755 -t "$1/opt/nginx/lib"
}

fill_haproxy() {
  unpack_debian "$1" haproxy
  fill_busybox "$1"
}

fill_caddy() { install -D -m 755 -t "$1/usr/bin" "$PROGRAMS/bin/caddy"; }
fill_traefik() { install -D -m 755 -t "$1/usr/bin" "$INGRESS/bin/traefik"; }
fill_prometheus() { install -D -m 755 -t "$1/usr/bin" "$PROGRAMS/bin/prometheus"; }
fill_etcd() { install -D -m 755 -t "$1/usr/bin" "$SERVERS"/bin/{etcd,etcdctl}; }

# Calls the compiler itself, as `dotnet build` would ask a package registry.
fill_dotnet() {
  local dotnet=$PROGRAMS/lib/dotnet references
  references=("$dotnet"/packs/*.Ref/*/ref/*/*.dll)
  install -d -m 755 "$1"/{apps,usr/lib/dotnet}
  cp -R "$dotnet"/{dotnet,host,shared} "$1/usr/lib/dotnet"
  DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 "$dotnet/dotnet" "$dotnet"/sdk/*/Roslyn/bincore/csc.dll -nologo \
    "${references[@]/#/-reference:}" "-out:$1/apps/Hop.dll" "$APPS/Hop.cs"
  cat >"$1/apps/Hop.runtimeconfig.json" <<JSON
{"runtimeOptions": {"framework": {"name": "Microsoft.AspNetCore.App", "version": "10.0.0"},
  "configProperties": {"System.Globalization.Invariant": true}}}
JSON
}

# A small library of glibc's that no program here loads by itself.
fill_preload() {
  install -d -m 755 "$1/etc"
  echo libBrokenLocale.so.1 >"$1/etc/ld.so.preload"
}

fill_setuid() {
  install -d -m 755 "$1/apps"
  tar -xOf "$(layer_file debian)" ./usr/bin/curl >"$1/apps/setuid-curl"
  chmod 4755 "$1/apps/setuid-curl"
}

install_compilers() { unpack_once "$COMPILERS" "${COMPILER_PACKAGES[@]}"; }

go_build() { # ARGUMENT...
  GOCACHE=$COMPILERS/cache CGO_ENABLED=0 env -u GOROOT "$COMPILERS"/usr/lib/go-*/bin/go build "$@"
}
