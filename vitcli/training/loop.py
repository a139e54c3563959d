"""The one training loop: Adam, a warm-up and cosine rate, clipping and early stopping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from vitcli.progress import SILENT, Progress
from vitcli.training.recipe import Schedule
from vitcli.training.splitting import Split
from vitcli.training.targets import Objective
from vitcli.vectors import Tensors

WARM_UP_SHARE = 0.05
MOMENTS, EPSILON = ("first", "second"), 1e-8


class Task(ABC):
    """What is fitted, and to which examples."""

    parameters: Tensors

    def __init__(self, split: Split, balance: bool) -> None:
        self.split, self.objective = split, Objective(split, balance)
        self.train_targets, self.validation_targets = map(
            self.objective.targets, (split.train, split.validation)
        )

    @abstractmethod
    def train_logits(self, batches: list[Tensor], epoch: int) -> Iterator[Tensor]:
        """For each batch of indices in turn, from the parameters as they are by then."""

    @abstractmethod
    def validation_logits(self) -> Tensor: ...

    def rate_factor(self, name: str) -> float:
        return 1.0


@dataclass(frozen=True)
class Epoch:
    epoch: int
    train_loss: float
    train_accuracy: float
    val_loss: float
    val_accuracy: float

    def __str__(self) -> str:
        return (
            f"Epoch {self.epoch}: loss {self.train_loss:.4f}, accuracy {self.train_accuracy:.1%}; "
            f"validation {self.val_loss:.4f}, {self.val_accuracy:.1%}."
        )


@dataclass
class State:
    """With the parameters, all that a run needs to go on."""

    best: Tensors
    moments: Tensors = field(default_factory=dict)
    history: list[Epoch] = field(default_factory=list)
    """Starts with epoch 0, before any step."""
    diverged: bool = False
    beats_guessing: bool = False

    @property
    def best_epoch(self) -> Epoch:
        return min(self.history, key=lambda epoch: epoch.val_loss)


def fit(
    task: Task,
    schedule: Schedule,
    state: State | None = None,
    after_epoch: Callable[[State], None] = lambda _: None,
    progress: Progress = SILENT,
) -> State:
    parameters = {name: tensor.requires_grad_() for name, tensor in task.parameters.items()}
    if state is None:
        loss, accuracy = _validate(task, schedule)
        state = State(_copy(parameters), history=[Epoch(0, math.nan, math.nan, loss, accuracy)])
    for name, parameter in parameters.items():
        for key in (f"{kind}.{name}" for kind in MOMENTS):
            state.moments[key] = state.moments.get(key, torch.zeros_like(parameter)).to(
                parameter.device
            )
    count = len(task.train_targets)
    steps = math.ceil(count / schedule.batch_size)
    for epoch in range(len(state.history), schedule.epochs + 1):
        if epoch - 1 - state.best_epoch.epoch >= schedule.patience:
            break
        progress.start(
            f"Epoch {epoch}/{schedule.epochs}, val {state.history[-1].val_accuracy:.1%}", count
        )
        order = np.random.default_rng([schedule.seed, epoch]).permutation(count)
        batches = list(torch.from_numpy(order).tensor_split(steps))
        total_loss = right = 0.0
        for step, (logits, batch) in enumerate(
            zip(task.train_logits(batches, epoch), batches, strict=True)
        ):
            targets = task.train_targets[batch].to(logits.device)
            batch_loss = task.objective.loss(logits, targets, schedule.label_smoothing)
            total_loss += batch_loss.item() * len(batch)
            if not math.isfinite(total_loss):
                break
            right += task.objective.right(logits, targets).sum().item()
            done = (epoch - 1) * steps + step + 1
            take_step(task, schedule, state.moments, batch_loss, done, schedule.epochs * steps)
            progress.advance(len(batch))
        loss, accuracy = _validate(task, schedule)
        if not math.isfinite(total_loss + loss):
            state.diverged = True
            break
        state.history.append(Epoch(epoch, total_loss / count, right / count, loss, accuracy))
        if state.best_epoch.epoch == epoch:
            state.best = _copy(parameters)
        after_epoch(state)
    state.beats_guessing = task.objective.beats_guessing(
        state.best_epoch.val_loss, task.validation_targets
    )
    return state


def take_step(
    task: Task, schedule: Schedule, moments: Tensors, loss: Tensor, step: int, steps: int
) -> None:
    """torch's AdamW as a function: its class imports the compiler, which takes a second."""
    gradients = torch.autograd.grad(loss, list(task.parameters.values()), materialize_grads=True)
    warm_up = min(1.0, step / (WARM_UP_SHARE * steps))
    rate = schedule.learning_rate * warm_up * (1 + math.cos(math.pi * (step - 1) / steps)) / 2
    with torch.no_grad():
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        scale = (schedule.clip / (norm + EPSILON)).clamp(max=1) if schedule.clip else 1
        for (name, parameter), gradient in zip(task.parameters.items(), gradients, strict=True):
            gradient = gradient * scale
            if is_matrix := name.endswith("weight") or name.startswith(("w_", "blocks_")):
                gradient.add_(parameter, alpha=schedule.l2)
                if schedule.l1:
                    gradient.add_(parameter.sign(), alpha=schedule.l1)
            first, second = ([moments[f"{kind}.{name}"]] for kind in MOMENTS)
            adamw(
                [parameter], [gradient], first, second, [], [torch.tensor(step - 1.0)],
                lr=rate * task.rate_factor(name), weight_decay=schedule.weight_decay * is_matrix,
                beta1=0.9, beta2=0.999, eps=EPSILON, amsgrad=False, maximize=False,
                fused=parameter.is_cpu and parameter.is_contiguous() and gradient.is_contiguous(),
            )  # fmt: skip


@torch.no_grad()
def _validate(task: Task, schedule: Schedule) -> tuple[float, float]:
    logits, targets = task.validation_logits().cpu(), task.validation_targets
    loss = task.objective.loss(logits, targets, schedule.label_smoothing)
    return loss.item(), task.objective.right(logits, targets).double().mean().item()


def _copy(parameters: Tensors) -> Tensors:
    return {name: tensor.detach().cpu().clone() for name, tensor in parameters.items()}


@torch.no_grad()
def load_into(parameters: Tensors, values: Tensors) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(values[name])
