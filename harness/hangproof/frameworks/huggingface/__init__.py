"""Hugging Face's Trainer, Accelerate and safetensors."""

from __future__ import annotations

from hangproof.frameworks.parts import Framework, Hidden, Patterns

_TRAINER = r"transformers/trainer(_seq2seq)?\.py:"
_ACCELERATOR = r"accelerate/accelerator\.py:"

_PATTERNS = Patterns(
    collective_methods=("gather_for_metrics", "save_state", "wait_for_everyone"),
    hidden=(
        *(
            Hidden(
                f"{_ACCELERATOR}{method}$",
                f"Accelerator.{method}",
                f"Accelerator.{method} {what}, so every process has to call it.",
                "call it on every process.",
            )
            for method, what in (
                ("save_state", "waits for the other processes"),
                ("load_state", "waits for the other processes"),
                ("gather_for_metrics", "is an all_gather"),
                ("gather", "is an all_gather"),
                ("pad_across_processes", "gathers the sizes"),
                ("reduce", "is an all_reduce"),
                ("check_trigger", "is an all_reduce"),
                ("wait_for_everyone", "is a barrier"),
            )
        ),
        Hidden(
            r"accelerate/data_loader\.py:(__iter__|_fetch_batches)",
            "a prepared DataLoader",
            "A DataLoader that Accelerate has prepared broadcasts when a pass over it starts.",
            "iterate over it on every process, or use a loader that was not prepared.",
        ),
    ),
    entry_points=tuple(
        Hidden(
            f"{_TRAINER}{method}$",
            f"Trainer.{method}",
            f"Trainer.{method} runs on all processes together.",
            "call it on every process.",
        )
        for method in ("train", "evaluate", "predict", "save_model")
    ),
    one_rank_only=(r"accelerate/.*:_inner$",),
    stop_flags=("control.should_training_stop", "control.should_epoch_stop"),
    step_loops=(_TRAINER,),
)


def _install_recording() -> None:
    from hangproof.frameworks.huggingface import recording

    recording.install()


def _install_fault_points() -> None:
    from hangproof.frameworks.huggingface import fault_points

    fault_points.install()


FRAMEWORK = Framework(_PATTERNS, _install_recording, _install_fault_points)
