# shellcheck shell=bash
# Makes an image of the machine's static busybox: the tests' app, and every pod's sandbox.

# Prints it in the format of `docker save`.
busybox_archive() {
  local work=$STATE/busybox applet layer
  install -d -m 755 "$work/root" "$work/root/bin"
  install -d -m 1777 "$work/root/tmp"
  install -m 755 "$(command -v busybox)" "$work/root/bin/"
  for applet in $(busybox --list); do
    [[ -e $work/root/bin/$applet ]] || ln -s busybox "$work/root/bin/$applet"
  done
  tar -C "$work/root" -cf "$work/layer.tar" .
  layer=$(sha256sum "$work/layer.tar")
  cat >"$work/config.json" <<JSON
{"architecture": "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')", "os": "linux",
 "config": {"Cmd": ["sleep", "2147483647"], "Env": ["PATH=/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:${layer%% *}"]}}
JSON
  cat >"$work/manifest.json" <<JSON
[{"Config": "config.json", "RepoTags": ["$BUSYBOX_IMAGE"], "Layers": ["layer.tar"]}]
JSON
  # ctr stops reading at the end mark, so padding after it could break the pipe.
  tar -C "$work" --blocking-factor 1 -c manifest.json config.json layer.tar
}
