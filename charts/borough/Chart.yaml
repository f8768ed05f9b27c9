apiVersion: v2
name: borough
description: A service mesh plane for one tenant of a shared cluster, with nothing cluster-scoped
type: application
version: 0.1.0
appVersion: 0.1.0
# Proxies are native sidecars, which are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
