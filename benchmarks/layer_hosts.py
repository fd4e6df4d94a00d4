"""A torchrun job that checks DDP training with the layer against one process on the whole batch.

It runs on any number of hosts. `layer_hosts.sh` makes two out of network namespaces.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.layer_common import print_table
from sbnconv.nn import SyncBatchNorm2d

TOLERANCE = 1e-9


def trained_state(norm_layer: type[nn.Module], batches: Tensor, distributed: bool) -> Tensor:
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), norm_layer(8), nn.ReLU(), nn.Conv2d(8, 8, 3), norm_layer(8), nn.Tanh()]
    net = nn.Sequential(*layers).double()
    model = nn.parallel.DistributedDataParallel(net) if distributed else net
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).exp().mean().backward()
        optimizer.step()
    return torch.cat([tensor.flatten() for tensor in net.state_dict().values()])


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    batches = torch.randn(20, dist.get_world_size(), 2, 3, 12, 12, dtype=torch.float64)
    expected = trained_state(nn.BatchNorm2d, batches.flatten(1, 2), distributed=False)
    errors = {
        layer: float((trained_state(layer, batches[:, dist.get_rank()], True) - expected).abs().max())
        for layer in (SyncBatchNorm2d, nn.BatchNorm2d)
    }
    if dist.get_rank() == 0:
        hosts = dist.get_world_size() // int(os.environ["LOCAL_WORLD_SIZE"])
        print(f"{dist.get_world_size()} ranks on {hosts} hosts, {len(batches)} steps in float64\n")
        rows = [[layer.__name__, f"{error:.1e}"] for layer, error in errors.items()]
        print_table(["Layer", "Largest difference from one process, in weights and buffers"], rows)
    dist.destroy_process_group()
    if not errors[SyncBatchNorm2d] < TOLERANCE:
        raise SystemExit("The ranks did not reach the weights of one process.")


if __name__ == "__main__":
    main()
