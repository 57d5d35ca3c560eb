# The first process of the node's namespaces: starts Kubernetes, says so in /run/node/ready, and stays.
set -euo pipefail
if [[ $$ != 1 || -w /proc/sys/kernel/panic ]]; then
    echo "The node is not confined, and the kubelet could change this machine. Use on_node.sh." >&2
    exit 1
fi

scripts=$(dirname "$0")
crds=$(realpath "$scripts/../../../../shared/crds")
address=10.96.0.1 # also that of the `kubernetes` Service, so no kube-proxy is needed
logs=/var/log/node
mkdir -p /run/node "$logs"
cd /run/node
export HOME=/root KUBECONFIG=/run/node/kubeconfig
export GOGC=300 # collecting garbage is much of the start-up otherwise
trap 'tail -n 15 "$logs"/*.log >&2' EXIT

daemon() { "$@" >>"$logs/$1.log" 2>&1 & }

await() {
    until "$@" >"$logs/await.log" 2>&1; do
        if ((SECONDS > 300)); then
            echo "The node gave up waiting for: $*" >&2
            exit 1
        fi
        sleep 0.25
    done
}

prepare_system() {
    mount -t sysfs -o ro sysfs /sys
    mount -t cgroup2 none /sys/fs/cgroup
    hostname node1
    ip link set lo up
    ip address add "$address/32" dev lo
    printf '127.0.0.1 localhost\n%s node1\n' "$address" >hosts
    echo "nameserver $address" >resolv.conf
    for file in hosts resolv.conf; do
        if [[ -f /etc/$file ]]; then mount --bind "$file" "/etc/$file"; fi
    done
}

write_credentials() {
    local token
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >tokens.csv
    openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
    openssl ecparam -name prime256v1 -genkey -noout -out server.key
    openssl req -x509 -key server.key -out server.crt -subj /CN=node1 \
        -addext "subjectAltName=IP:$address,DNS:kubernetes.default.svc" -addext keyUsage=digitalSignature,keyCertSign
    cat >kubeconfig <<END
apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://$address", certificate-authority: $PWD/server.crt}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
current-context: test
END
}

# A test restarts the API server by killing it.
# With WatchList and an etcd before 3.4.31, it refuses a watch that gives no resource version, as Argo's do.
keep_apiserver_running() {
    while true; do
        kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address="$address" --advertise-address="$address" \
            --secure-port=443 --tls-cert-file=server.crt --tls-private-key-file=server.key \
            --service-cluster-ip-range=10.96.0.0/24 --kubelet-preferred-address-types=InternalIP \
            --token-auth-file=tokens.csv --authorization-mode=RBAC \
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
            --service-account-issuer=https://kubernetes.default.svc --shutdown-watch-termination-grace-period=1s \
            --enable-admission-plugins=OwnerReferencesPermissionEnforcement --feature-gates=WatchList=false \
            --disable-admission-plugins=TaintNodesByCondition &
        echo $! >apiserver.pid
        wait $! || true
        sleep 1
    done
}

start_containerd() {
    python "$scripts/images.py"
    mkdir cni
    cp "$scripts/cni.conflist" cni/
    daemon containerd --config "$scripts/containerd.toml"
    for image in pause kfvision; do await ctr --namespace k8s.io images import --snapshotter native "$image.tar"; done
}

node_is_ready() {
    [[ $(kubectl get node node1 -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}') == True ]]
}

prepare_system
write_credentials
daemon etcd --data-dir /var/lib/etcd --heartbeat-interval 10 --election-timeout 100 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380
keep_apiserver_running >"$logs/kube-apiserver.log" 2>&1 &
start_containerd # before the kubelet, which would try to pull the pause image
if [[ -d /var/lib/programs ]]; then
    await kubectl get --raw /readyz # the programs bring their own CRDs
else
    python "$scripts/crds.py" "$crds"
fi

daemon kubelet --config "$scripts/kubelet.yaml" --kubeconfig kubeconfig --node-ip "$address"
daemon kube-scheduler --kubeconfig=kubeconfig --leader-elect=false --secure-port=0
daemon coredns -conf "$scripts/Corefile"
# After the CRDs, or the garbage collector finds them only half a minute later. A busy node is not to be evicted from.
daemon kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
    --service-account-private-key-file=accounts.key --root-ca-file=server.crt --flex-volume-plugin-dir=plugins \
    --controllers='*,-node-lifecycle-controller' --kube-api-qps=200 --kube-api-burst=400
await kubectl get serviceaccount/default configmap/kube-root-ca.crt
await node_is_ready
# This kubelet measures no disk, and so offers none to the workers that request some.
kubectl patch node node1 --subresource=status --type=merge \
    -p '{"status": {"capacity": {"ephemeral-storage": "1Ti"}, "allocatable": {"ephemeral-storage": "1Ti"}}}' >/dev/null
await getent hosts kubernetes.default.svc.cluster.local

touch ready
wait
