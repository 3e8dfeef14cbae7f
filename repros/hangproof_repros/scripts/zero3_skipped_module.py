"""One of rank 1's batches has no image, so it skips a module that DeepSpeed's ZeRO-3 has sharded.

ZeRO-3 gathers and prefetches weights in the order of the last step. Rank 1 leaves that order alone.
"""

import os
import sys

import deepspeed
import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv
SHARD_EVERYTHING = {
    "stage": 3,
    "stage3_param_persistence_threshold": 0,
    "stage3_prefetch_bucket_size": 100,
    "reduce_bucket_size": 1000,
    "sub_group_size": 1000,
}


class VisionLanguageModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.vision = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.head = torch.nn.Linear(8, 8)

    def forward(self, text: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(text)
        if len(images):
            hidden = hidden + self.vision(images).mean(0)  # the bug
        elif FIXED:
            hidden = hidden + 0 * self.vision(images.new_zeros(1, 8)).mean(0)
        loss: torch.Tensor = self.head(hidden).square().mean()
        return loss


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    os.environ.setdefault("LOCAL_SIZE", os.environ["LOCAL_WORLD_SIZE"])
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU, it would be compiled first
    deepspeed.init_distributed(backend)
    rank, model = dist.get_rank(), VisionLanguageModel()
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": SHARD_EVERYTHING},
    )
    for step in range(4):
        images = torch.randn(0 if (rank, step) == (1, 2) else 2, 8, device=engine.device)
        engine.backward(engine(torch.randn(4, 8, device=engine.device), images))
        engine.step()
    with torch.no_grad():
        torch.save(engine(*torch.ones(2, 1, 8, device=engine.device)), f"result-{rank}.pt")
    dist.destroy_process_group()
