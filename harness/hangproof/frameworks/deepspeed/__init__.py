"""DeepSpeed's engine and ZeRO."""

from __future__ import annotations

from hangproof.frameworks.parts import RUN_THE_MODULE, Framework, Hidden, Patterns

_ENGINE = r"deepspeed/runtime/engine\.py:"
_FETCH = r"deepspeed/runtime/zero/parameter_offload\.py:"
_COMPARE = r"deepspeed/runtime/zero/utils\.py:assert_(ints|lst_len)_same_as_other_ranks"

_PATTERNS = Patterns(
    collective_methods=("save_checkpoint", "save_16bit_model"),
    hidden=(
        *(
            Hidden(
                f"{_ENGINE}{method}$",
                f"DeepSpeed's {method}",
                f"DeepSpeed's {method} needs the shard of every rank.",
                "call it on every rank.",
            )
            for method in ("save_checkpoint", "load_checkpoint", "save_16bit_model")
        ),
        Hidden(
            r"deepspeed/runtime/zero/partition_parameters\.py:__(enter|exit)__",
            "GatheredParameters",
            "GatheredParameters gathers the shard of every rank.",
            "enter it on every rank, and use the parameters on one.",
        ),
        Hidden(
            f"{_FETCH}|{_COMPARE}",
            "ZeRO-3",
            "ZeRO-3 gathers each module's parameters as it runs.",
            "run the same modules, in the same order, on every rank.",
            RUN_THE_MODULE,
        ),
        *(
            Hidden(
                f"{_ENGINE}{method}$",
                f"DeepSpeed's {method}",
                f"DeepSpeed's {method} reduces gradients, so every rank has to make it for each batch.",
                "make it on every rank.",
                "decide together whether to skip a batch (all_reduce a flag), or backpropagate a zero loss.",
            )
            for method in ("backward", "step")
        ),
    ),
    module_gathers=(_FETCH,),
)


def _install_recording() -> None:
    from hangproof.frameworks.deepspeed import recording

    recording.install()


FRAMEWORK = Framework(
    _PATTERNS, _install_recording, install_fault_points=lambda: None
)  # torch's points serve
