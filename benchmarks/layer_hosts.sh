#!/usr/bin/env bash
# Runs layer_hosts.py as one torchrun job on two "hosts": network namespaces joined by a veth pair, with no
# route to anywhere else. Needs Linux, root and iproute2.
#
#     sudo benchmarks/layer_hosts.sh [PYTHON]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${1:-.venv/bin/python}
host=sbnconv-$$
pids=()

clean_up() {
    kill "${pids[@]}" 2>/dev/null || true
    ip netns delete "$host-0" || true
    ip netns delete "$host-1" || true
}
trap clean_up EXIT

ip netns add "$host-0"
ip netns add "$host-1"
ip link add wire netns "$host-0" type veth peer name wire netns "$host-1"
for node in 0 1; do
    ip -netns "$host-$node" address add "192.0.2.$((node + 1))/24" dev wire
    ip -netns "$host-$node" link set wire up
    ip -netns "$host-$node" link set lo up
done

for node in 0 1; do
    GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 SBNCONV_CHECK_RANKS=60 ip netns exec "$host-$node" \
        "$python" -m torch.distributed.run --nnodes 2 --node-rank "$node" --nproc-per-node 1 \
        --master-addr 192.0.2.1 --master-port 29500 --module benchmarks.layer_hosts &
    pids+=($!)
done
for pid in "${pids[@]}"; do
    wait "$pid"
done
pids=()
