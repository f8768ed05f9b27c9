# shellcheck shell=bash
# The cluster's two registries, of which the private one asks for a password, and how images get there.

OCI=application/vnd.oci.image

configure_registries() {
  local hash
  # The registry takes only bcrypt, which Perl gets from the C library.
  hash=$(perl -e 'print crypt($ARGV[0], q($2b$04$) . $ARGV[1])' "${REGISTRY_LOGIN#*:}" "$(openssl rand -hex 11)")
  echo "${REGISTRY_LOGIN%%:*}:$hash" >"$PKI/htpasswd"
  configure_registry public "$PUBLIC_REGISTRY" ""
  configure_registry private "$PRIVATE_REGISTRY" "auth: {htpasswd: {realm: borough-test, path: $PKI/htpasswd}}"
}

configure_registry() { # NAME ADDRESS MORE-SETTINGS
  cat >"$STATE/registry-$1.yaml" <<YAML
version: 0.1
log: {level: warn}
storage: {filesystem: {rootdirectory: $STATE/registry-$1}}
http: {addr: "$2", secret: $(openssl rand -hex 16), tls: {certificate: $PKI/registry.crt, key: $PKI/registry.key}}
$3
YAML
  mkdir -p "$STATE/certs.d/$2"
  cp "$PKI/ca.crt" "$STATE/certs.d/$2"
}

push() { push_to "$PUBLIC_REGISTRY" "$@"; }
push_private() { push_to "$PRIVATE_REGISTRY" "$@"; }

# The tag names an index of platforms, as most real tags do. All are in one repository, to share layers.
push_to() { # REGISTRY TAG MORE-VARIABLES FIELDS LAYER...
  local api=https://$1/v2/$REPOSITORY config=$STATE/config.json manifest=$STATE/manifest.json
  local digest layer layers=()
  for layer in "${@:5}"; do
    push_blob "$api" "$(layer_file "$layer")" "$(layer_digest "$layer")"
    layers+=("{$(descriptor layer.v1.tar "$(layer_file "$layer")" "$(layer_digest "$layer")")}")
  done
  image_config "${@:3}" >"$config"
  push_blob "$api" "$config" "$(digest_of "$config")"
  cat >"$manifest" <<JSON
{"schemaVersion": 2, "mediaType": "$OCI.manifest.v1+json", "layers": [$(with_commas "${layers[@]}")],
 "config": {$(descriptor config.v1+json "$config" "$(digest_of "$config")")}}
JSON
  digest=$(digest_of "$manifest")
  put_manifest "$api/manifests/$digest" manifest <"$manifest"
  put_manifest "$api/manifests/$2" index <<JSON
{"schemaVersion": 2, "mediaType": "$OCI.index.v1+json", "manifests": [
 {$(descriptor manifest.v1+json "$manifest" "$digest"), "platform": {$PLATFORM}}]}
JSON
}

push_blob() { # API FILE DIGEST
  local upload
  ask_registry --head "$1/blobs/$3" >/dev/null 2>&1 && return
  upload=$(ask_registry --request POST --write-out '%header{location}' "$1/blobs/uploads/")
  ask_registry --upload-file "$2" "$upload&digest=$3"
}

put_manifest() { # URL KIND
  ask_registry --request PUT --header "Content-Type: $OCI.$2.v1+json" --data-binary @- "$1"
}

ask_registry() { # CURL-ARGUMENT...
  inside curl --silent --show-error --fail --cacert "$PKI/ca.crt" --user "$REGISTRY_LOGIN" "$@"
}

descriptor() { # TYPE FILE DIGEST
  echo "\"mediaType\": \"$OCI.$1\", \"size\": $(stat --format %s "$2"), \"digest\": \"$3\""
}

digest_of() { # FILE
  echo "sha256:$(sha256sum "$1" | cut -d ' ' -f 1)"
}
