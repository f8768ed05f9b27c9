apiVersion: v2
name: borough
description: A service mesh plane for one tenant of a shared cluster, with nothing cluster-scoped
type: application
version: 0.1.0
appVersion: 0.1.0
# Injected pods use native sidecars and the `sleep` hook, which are both on by default from 1.30.
kubeVersion: ">=1.30.0-0"
