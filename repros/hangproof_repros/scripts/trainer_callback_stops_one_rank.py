"""A callback stops Hugging Face's Trainer by a measure that each process takes for itself.

Rank 1's clock is ahead, so it leaves the loop first, and the others wait for it in the next backward pass.
"""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

FIXED = "--fixed" in sys.argv


class Regressor(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Linear(8, 1)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.net(x).square().mean()}


class TimeLimit(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        minutes = state.global_step + 2 * (args.process_index == 1)  # stands for a clock
        if FIXED:
            latest = torch.tensor(minutes, device=args.device)
            dist.all_reduce(latest, op=dist.ReduceOp.MAX)
            minutes = int(latest)
        if minutes >= 5:
            control.should_training_stop = True  # the bug


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    arguments = TrainingArguments(
        "output",
        use_cpu=backend != "nccl",
        ddp_backend=backend,
        ddp_find_unused_parameters=False,
        max_steps=10,
        per_device_train_batch_size=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model, rows = Regressor(), [{"x": row} for row in torch.randn(128, 8)]
    Trainer(model, arguments, train_dataset=rows, callbacks=[TimeLimit()]).train()
    dist.barrier()
    torch.save(model.state_dict(), f"weights-{dist.get_rank()}.pt")
    dist.destroy_process_group()
