apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 10.96.0.1
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /run/node/plugins
clusterDNS: [10.96.0.1]
clusterDomain: cluster.local
resolvConf: ""
# The node has no cgroup controllers, so it enforces no limits and evicts nothing.
featureGates: {KubeletInUserNamespace: true, KubeletCrashLoopBackOffMax: true}
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
evictionHard: {memory.available: "0%"}
failSwapOn: false
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
# Tests would otherwise wait 10 s, then 20 s and so on, for a container to restart.
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
