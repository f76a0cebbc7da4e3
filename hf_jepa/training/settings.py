"""The settings of the trainer. Those that `TrainingArguments` also has mean the same here."""

from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..common.settings import Settings, auto, setting

if TYPE_CHECKING:
    import torch

FREE_ON_RESUME = {  # The length may only grow, and the global batch must stay.
    *("output_dir", "max_steps", "length_history", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("save_steps", "save_minutes", "save_total_limit", "milestone_steps"),
    *("logging_steps", "eval_steps", "report_to", "run_name", "disable_tqdm"),
    *("bf16", "fp16", "torch_compile", "torch_compile_mode", "gradient_checkpointing", "dataloader_num_workers"),
}


def _tracker_list(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given or []
    return [name for name in names if name != "none"] if isinstance(names, list) else given


Trackers = Annotated[list[Literal["tensorboard", "wandb", "trackio"]], BeforeValidator(_tracker_list)]


def _in_order(history: list[tuple[int, int]]) -> list[tuple[int, int]]:
    is_ordered = all(step < following < length for (step, length), (following, _) in pairwise(history))
    if history and not (is_ordered and history[0][0] == 0 and history[-1][0] < history[-1][1]):
        raise ValueError("the steps must rise from 0, and each must be below its own length and the one before")
    return history


LengthHistory = Annotated[list[tuple[int, Annotated[int, Field(le=2**53)]]], AfterValidator(_in_order)]


class TrainingSettings(Settings):
    output_dir: str = auto("runs/run", "The folder for the model, its checkpoints and its logs.", min_length=1)
    seed: int = setting(
        0, "Random seed for the initial weights, the order of samples, crops and masks.", ge=0, lt=2**63
    )

    max_steps: int = auto(1000, "Number of optimiser steps in the run. Overrides `num_train_epochs`.", ge=0)
    length_history: LengthHistory = setting(
        [],
        "How a time budget corrected the run's length: pairs of a step and the length that was planned after it. The "
        "schedules follow it if its last length is `max_steps`. Give it in a recipe file, not as a flag.",
    )
    per_device_train_batch_size: int = auto(128, "Batch size of one forward pass on one device.", ge=1)
    gradient_accumulation_steps: int = auto(1, "Number of batches whose gradients make one optimiser step.", ge=1)

    optim: Literal["adamw", "adam", "lamb", "muon"] = auto(
        "adamw",
        "The optimiser. `adam` adds weight decay to the gradient. `muon` uses AdamW for all but weight matrices.",
    )
    learning_rate: float = auto(1e-3, "The peak learning rate.", ge=0)
    base_learning_rate: float | None = setting(
        None,
        "Learning rate for a global batch size of 256, scaled linearly to give `learning_rate` unless that is set.",
        ge=0,
    )
    start_learning_rate: float = setting(0.0, "Learning rate at the start of the warm-up.", ge=0)
    final_learning_rate: float = setting(0.0, "Learning rate at the end of the decay or the cool-down.", ge=0)
    lr_scheduler_type: Literal["cosine", "linear", "constant"] = auto(
        "cosine", "The learning rate schedule after the warm-up."
    )
    warmup_steps: float = setting(
        0.1, "Steps of linear learning rate warm-up; a value below 1 is a fraction of the run.", ge=0
    )
    cooldown_steps: float = setting(
        0.0, "Steps of linear learning rate cool-down at the end; a value below 1 is a fraction of the run.", ge=0
    )
    weight_decay: float = auto(
        0.04, "Weight decay at the start, decoupled except with `adam`. Biases and norms get none.", ge=0
    )
    final_weight_decay: float | None = setting(
        None, "Weight decay at the end of its cosine schedule. Default: constant weight decay.", ge=0
    )
    ema_momentum: float = auto(0.996, "Momentum of the EMA weights at the start.", ge=0, le=1)
    final_ema_momentum: float = setting(1.0, "Momentum of the EMA weights at the end of its linear ramp.", ge=0, le=1)
    ema_ramp_steps: float = setting(
        0.0, "Steps of the EMA momentum's ramp; a value below 1 is a fraction of the run, and 0 is the whole run.", ge=0
    )
    ipe_scale: float = setting(
        1.0,
        "Factor that stretches the learning rate, weight decay and EMA schedules, so the run stops before they end.",
        ge=1,
    )
    adam_beta1: float = setting(0.9, "Beta1 of Adam, AdamW and LAMB, and the momentum of Muon.", ge=0, lt=1)
    adam_beta2: float = setting(0.999, "Beta2 of Adam, AdamW and LAMB.", ge=0, lt=1)
    adam_epsilon: float = setting(1e-8, "Epsilon of Adam, AdamW and LAMB.", gt=0)
    max_grad_norm: float = setting(0.0, "Clip the gradient to this norm; 0 is off.", ge=0)

    bf16: bool = auto(False, "Use bfloat16 mixed precision, with weights in fp32. `false` trains all in fp32.")
    fp16: bool = auto(False, "Use float16 mixed precision with loss scaling. Needs a GPU.")
    torch_compile: bool = setting(False, "Compile the objective with `torch.compile`.")
    torch_compile_mode: Literal["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] | None = setting(
        None, "Turn on `torch.compile` in this mode. `reduce-overhead` and `max-autotune` use CUDA graphs."
    )
    gradient_checkpointing: bool = setting(False, "Recompute activations to save memory.")
    dataloader_num_workers: int = auto(0, "Number of data loader workers for each device.", ge=0)

    save_steps: int = auto(0, "Steps between checkpoints; 0 saves only by `save_minutes` and at the end.", ge=0)
    save_minutes: float = setting(30.0, "Maximum minutes between checkpoints; 0 is no limit.", ge=0)
    save_total_limit: int | None = setting(
        2, "Number of checkpoints to keep, besides those of `milestone_steps`; 0 or none keeps all.", ge=0
    )
    milestone_steps: int = setting(0, "Steps between checkpoints that are never deleted; 0 is off.", ge=0)

    logging_steps: int = setting(10, "Steps between two lines of `metrics.jsonl`.", ge=1)
    eval_steps: int = auto(0, "Steps between two evaluations; 0 evaluates only at the start and the end.", ge=0)
    report_to: Trackers = setting(
        [], "Trackers to log to, besides `metrics.jsonl`: any of `tensorboard`, `wandb` and `trackio`."
    )
    run_name: str | None = setting(None, "The run's name in the trackers. Default: the output folder's name.")
    disable_tqdm: bool = setting(False, "Hide the progress bar.")

    @model_validator(mode="after")
    def _one_precision(self) -> Self:
        if self.bf16 and self.fp16:
            raise ValueError("bf16 and fp16 are both on; choose one")
        return self

    @property
    def planned_lengths(self) -> list[tuple[int, int]]:
        """The `length_history`, or that of a run whose length never changed if another length was given since."""
        history = self.length_history
        return history if history and history[-1][1] == self.max_steps else [(0, self.max_steps)]

    def length_at(self, step: int) -> int:
        """The length that was planned when `step`, counted from 1, was taken."""
        return next(length for start, length in reversed(self.planned_lengths) if start < step)

    def change_length(self, step: int, length: int) -> None:
        self.length_history, self.max_steps = [*self.planned_lengths, (step, length)], length

    @property
    def compiles(self) -> bool:
        return self.torch_compile or self.torch_compile_mode is not None

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.torch_compile_mode in ("reduce-overhead", "max-autotune")

    @property
    def mixed_precision(self) -> str:
        return "bf16" if self.bf16 else "fp16" if self.fp16 else "no"

    def autocast(self, device: "torch.device") -> "torch.autocast":
        """The run's mixed precision, for work outside the trainer."""
        import torch

        return torch.autocast(device.type, torch.float16 if self.fp16 else torch.bfloat16, self.bf16 or self.fp16)
