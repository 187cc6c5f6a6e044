"""Data-parallel training that hangs whenever the ranks get different numbers of batches."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
model = DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.ones(6, 8, 4)[rank::world]:
    optimizer.zero_grad()
    model(batch.cuda()).sum().backward()
    optimizer.step()
dist.barrier()
