"""Lightning and TorchMetrics."""

from __future__ import annotations

from hangproof.frameworks.parts import Check, Framework, Hidden, Patterns

_PACKAGE = r"lightning(/pytorch)?/"
_TRAINER = _PACKAGE + r"trainer/trainer\.py:"
_FABRIC = r"lightning[_/]fabric/fabric\.py:"
_SYNC_MONITOR = "log the monitored metric on every rank, with sync_dist=True."
_READ_FIRST = "read it on every rank, and keep the value for the one that uses it."

_PATTERNS = Patterns(
    collective_methods=("save_checkpoint",),
    hidden=(
        Hidden(
            _PACKAGE + r"trainer/connectors/logger_connector/result\.py:",
            "self.log(sync_dist=True)",
            "Synced metrics are reduced one by one, and paired by their order, not by their names.",
            "log the same names, in the same order, on every rank.",
        ),
        Hidden(
            _PACKAGE + r"callbacks/model_checkpoint\.py:",
            "ModelCheckpoint",
            "ModelCheckpoint makes collectives that depend on the monitored value, so the ranks have to agree on it.",
            _SYNC_MONITOR,
        ),
        Hidden(
            _TRAINER + "log_dir",
            "Trainer.log_dir",
            "Trainer.log_dir broadcasts, so every rank has to read it.",
            _READ_FIRST,
        ),
        Hidden(
            _TRAINER + "save_checkpoint",
            "Trainer.save_checkpoint",
            "Trainer.save_checkpoint ends with a barrier, so every rank has to call it.",
            "call it on every rank (only rank 0 writes), and base any condition on synced values.",
        ),
        Hidden(
            _TRAINER + "estimated_stepping_batches",
            "Trainer.estimated_stepping_batches",
            "Trainer.estimated_stepping_batches sets the data up with collectives.",
            _READ_FIRST,
        ),
        Hidden(
            _PACKAGE + r"callbacks/early_stopping\.py:",
            "EarlyStopping",
            "EarlyStopping reduces its decision, but only on ranks that have the monitored metric.",
            _SYNC_MONITOR,
        ),
        Hidden(
            _PACKAGE + r"core/module\.py:all_gather",
            "self.all_gather",
            "self.all_gather needs a value from every rank, also when only one uses the result.",
            "call it on every rank, with tensors of one shape, and use the result on one.",
        ),
        Hidden(
            _PACKAGE + r"loops/training_epoch_loop\.py:_broadcast_sigterm_tensor",
            "Lightning's SIGTERM check",
            "Lightning broadcasts a flag before each training batch.",
            "give every rank the same number of batches, and set trainer.should_stop on all ranks or none.",
        ),
        *(
            Hidden(
                f"{_FABRIC}{method}$",
                f"Fabric.{method}",
                f"Fabric.{method} ends with a barrier, so every rank has to call it.",
                "call it on every rank.",
            )
            for method in ("save", "load")
        ),
        Hidden(
            r"torchmetrics/metric\.py:(sync|_sync_dist)",
            "Metric.compute",
            "Metric.compute gathers the metric's state, so every rank has to call it.",
            "call it on every rank, or build the metric with sync_on_compute=False.",
        ),
    ),
    entry_points=tuple(
        Hidden(
            f"{_TRAINER}{method}$",
            f"Trainer.{method}",
            f"Trainer.{method} runs on all of the Trainer's ranks together.",
            "call it on every rank. To use one device, destroy the process group and build a new Trainer.",
        )
        for method in ("fit", "validate", "test", "predict")
    ),
    one_rank_only=(r"/rank_zero\.py:wrapped_fn",),
    stop_flags=("trainer.should_stop",),
    step_loops=(_PACKAGE + r"(loops/|trainer/training_loop\.py)",),  # the second before 1.4
    checks=(
        Check(
            _PACKAGE + r"loops/optimization/automatic\.py:_training_step$",
            "return a loss on every rank. To skip a batch, return the model's output, summed, times 0.",
        ),
        Check(_PACKAGE + r"callbacks/model_checkpoint\.py:_save_topk_checkpoint$", _SYNC_MONITOR),
        Check(_PACKAGE + r"callbacks/early_stopping\.py:_validate_condition_metric$", _SYNC_MONITOR),
    ),
)


def _install_recording() -> None:
    from hangproof.frameworks.lightning import recording

    recording.install()


def _install_fault_points() -> None:
    from hangproof.frameworks.lightning import fault_points

    fault_points.install()


FRAMEWORK = Framework(_PATTERNS, _install_recording, _install_fault_points)
