"""Training that resumes from its last checkpoint when torchrun restarts it."""

import os

import torch
import torch.distributed as dist

# torchrun keeps its store over a restart, and gloo would find the dead ranks' addresses in it.
store, rank, world_size = next(dist.rendezvous("env://"))
fresh = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=fresh, rank=rank, world_size=world_size)

torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
first_step = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]
    print(f"rank {rank} resumes after step {first_step}\n", end="")

for step in range(first_step, 12):
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * world_size + rank))
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    if rank == 0 and (step + 1) % 4 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(state, "partial.pt")
        os.replace("partial.pt", "last.pt")  # so that a torn write never replaces a good checkpoint
dist.barrier()
