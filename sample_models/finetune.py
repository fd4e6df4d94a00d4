"""Fine-tunes a whole pickled model on the shapes data, alone or with each batch split over ranks.

torchrun --standalone --nproc-per-node 2 sample_models/finetune.py IN.pt OUT.pt
"""

import argparse
import os

import torch
import torch.distributed as dist
from shapes import make_batch

BATCH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    model = trained = torch.load(options.input, weights_only=False).train()
    if ranks > 1:
        dist.init_process_group("gloo")
        trained = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    data = torch.Generator().manual_seed(2)
    for _ in range(options.steps):
        images, labels = (tensor.tensor_split(ranks)[rank] for tensor in make_batch(BATCH, data))
        loss = torch.nn.functional.cross_entropy(trained(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        print(f"loss after {options.steps} steps: {loss.item():.4f}")
        torch.save(model.eval(), options.output)
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
