# Helm 4 takes a post-renderer only as a plugin. It needs `borough` on the path.
apiVersion: v1
type: postrenderer/v1
name: borough
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
  - command: borough
    args: [inject, "-"]
