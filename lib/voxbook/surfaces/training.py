"""Training on a directory in the competition's layout, in one process or under torchrun.

Every random choice depends only on the seed and the patch index, so resumed and distributed runs see the same patches
as an uninterrupted single process.
"""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import compress, islice
from math import ceil, isfinite
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from voxbook.base.atomic import AnyPath, lock_directory, write_text
from voxbook.base.errors import InputError
from voxbook.base.ownership import has_signature, refuse_foreign_files
from voxbook.base.tables import format_csv
from voxbook.surfaces.checkpoints import convert_to_builtins, load_checkpoint, save_checkpoint
from voxbook.surfaces.devices import (
    choose_precision,
    enable_autocast,
    explain_out_of_memory,
    get_device,
    get_device_memory,
    list_devices,
    move_network,
)
from voxbook.surfaces.network import TopoPreservingUNet3D
from voxbook.surfaces.patches import PatchSampler, assign_stratified_folds, read_labelled_entries
from voxbook.surfaces.plans import Plan
from voxbook.surfaces.volumes import IGNORE, SHEET

BEST_CHECKPOINT, LAST_CHECKPOINT = "best.pt", "last.pt"
HISTORY_FILE, CURVES_FILE = "history.csv", "curves.png"
History = list[dict[str, Any]]

_PREFETCH_COUNT = 8  # threads and prefetched patches; decoding a volume takes about one GPU step
_ACTIVATION_BYTES = 45  # stored per voxel and first-stage channel: a lower bound, measured in bfloat16
_MEMORY_ADVICE = "reduce patch or batch, or use the small plan"
_MIN_VALIDATION_PATCHES = 32
_FINAL_LEARNING_RATE = 1e-6


class Learner:
    """A network with its optimiser, training step and validation."""

    @explain_out_of_memory(_MEMORY_ADVICE)
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device, self.precision = plan, device, choose_precision(device, plan.precision, training=True)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(plan.seed)
            self.network = TopoPreservingUNet3D(plan.architecture)
        move_network(self.network, device)
        self._parallel_network: nn.Module = self.network
        if distributed.is_initialized():  # without deep supervision, its heads get no gradient
            self._parallel_network = DistributedDataParallel(self.network, find_unused_parameters=not plan.loss.deep)
        self.optimiser = torch.optim.AdamW(
            self.network.parameters(), plan.learning_rate, weight_decay=plan.weight_decay, fused=True
        )

    @explain_out_of_memory(_MEMORY_ADVICE)
    def step(self, patches: np.ndarray, targets: np.ndarray, seeds: Sequence[int]) -> Tensor:
        """Run one optimiser step on a batch `(N, 1, S, S, S)`, and return the loss on the device."""
        scans, labels = (torch.from_numpy(batch).to(self.device) for batch in (patches, targets))
        scans, labels = self.plan.augmentation(scans, labels, seeds)
        with enable_autocast(self.precision, self.device):
            outputs = self._parallel_network(scans, deep=bool(self.plan.loss.deep))
        loss = self.plan.loss(outputs if self.plan.loss.deep else [outputs], labels)
        self.optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
        self.optimiser.step()
        return loss.detach()

    @explain_out_of_memory(_MEMORY_ADVICE)
    @torch.no_grad()
    def compute_dice(self, patches: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
        """Return the Dice coefficient over the non-ignored voxels of all processes' patches."""
        sums = torch.zeros(2, dtype=torch.int64, device=self.device)
        for patch in patches:
            scan, label = (torch.from_numpy(array[None]).to(self.device) for array in patch)
            with enable_autocast(self.precision, self.device):
                predicted, true = (self.network(scan) > 0) & (label != IGNORE), label == SHEET
            sums += torch.stack([2 * (predicted & true).sum(), predicted.sum() + true.sum()])
        overlap, total = _sum_over_processes(sums).tolist()
        return overlap / max(total, 1)


def create_scheduler(optimiser: torch.optim.Optimizer, plan: Plan, step_count: int, first_step: int) -> SequentialLR:
    """Create a linear warm-up and cosine decay over `step_count` steps, advanced to `first_step`.

    Replaying the schedule reproduces an uninterrupted run exactly, so checkpoints need no scheduler state.
    """
    optimiser.param_groups[0]["lr"] = plan.learning_rate  # a restored optimiser holds a decayed rate
    warm_up_steps = max(1, int(step_count * min(plan.warm_up / plan.epochs, 0.1)))
    warm_up = LinearLR(optimiser, 1 / warm_up_steps, total_iters=warm_up_steps - 1)
    decay = CosineAnnealingLR(optimiser, max(1, step_count - warm_up_steps), _FINAL_LEARNING_RATE)
    scheduler = SequentialLR(optimiser, [warm_up, decay], [warm_up_steps])
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it is stepped without the optimiser
        for _ in range(first_step):
            scheduler.step()
    return scheduler


def train(
    data: AnyPath,
    folder: AnyPath,
    plan: Plan | None = None,
    device: str | None = None,
    progress: Callable[[str], None] | None = None,
    on_epoch: Callable[[History], None] | None = None,
) -> History:
    """Train on `data/train.csv`, and write `best.pt`, `last.pt` and `history.csv` to the directory `folder`.

    If `folder` holds a run with the same plan and volumes, training resumes after its last complete epoch. Any other
    run raises `InputError`.

    Args:
        device: By default the first GPU, or under torchrun the local rank's GPU, or else the CPU.
        progress, on_epoch: Called on rank 0, with a progress message and with the history so far.

    Returns:
        For each epoch, its number, mean loss, last learning rate and validation Dice (`None` if not validated).
    """
    plan, folder = plan or Plan(), Path(folder)
    with _join_process_group(device) as (rank_device, rank, world_size), _lock_run_directory(folder, rank):
        report_progress = progress if progress and not rank else lambda _: None
        if plan.batch % world_size:
            raise InputError(f"batch must be a multiple of the process count {world_size}, got {plan.batch}")
        step_bytes = _ACTIVATION_BYTES * plan.batch // world_size * plan.patch**3 * plan.architecture.widths[0]
        if step_bytes > get_device_memory(rank_device):
            raise InputError(
                f"a step needs over {step_bytes / 1e9:.0f} GB, more than {rank_device} has: {_MEMORY_ADVICE}"
            )
        learner = Learner(plan, rank_device)
        training, validation = _split_folds(Path(data), plan, report_progress)
        checksums = [training.checksums, validation.checksums]
        history, steps = _resume_run(folder, learner, checksums), plan.steps or ceil(len(training) / plan.batch)
        report_progress(
            f"{len(training)} training and {len(validation)} validation volumes; {rank_device}, {learner.precision}"
        )
        if history:
            report_progress(f"resuming after epoch {len(history)}")

        def sample_training_patch(index: int) -> tuple[np.ndarray, np.ndarray, int]:
            order = np.random.default_rng([plan.seed, 0, index // len(training)]).permutation(len(training))
            rng = np.random.default_rng([plan.seed, 1, index])
            scan, label = training.sample_patch(order[index % len(training)], rng, plan.foreground)
            return scan, label, int(rng.integers(2**62))

        def sample_validation_patch(index: int) -> tuple[np.ndarray, np.ndarray]:
            return validation.sample_patch(index % len(validation), np.random.default_rng(index), 0.5)

        def write_history() -> None:
            write_text(folder / HISTORY_FILE, format_csv([[*history[0]], *([*row.values()] for row in history)]))
            if on_epoch:
                on_epoch(history)

        if history and not rank:
            write_history()
        indices = range(len(history) * steps * plan.batch + rank, plan.epochs * steps * plan.batch, world_size)
        samples = _prefetch(sample_training_patch, indices)
        scheduler = create_scheduler(learner.optimiser, plan, plan.epochs * steps, len(history) * steps)
        for epoch in range(len(history) + 1, plan.epochs + 1):
            loss_sum = torch.zeros((), device=rank_device)
            for _ in range(steps):
                scans, labels, seeds = zip(*islice(samples, plan.batch // world_size), strict=True)
                learning_rate = learner.optimiser.param_groups[0]["lr"]
                loss_sum += learner.step(np.stack(scans), np.stack(labels), seeds)
                scheduler.step()
            loss, dice = float(_sum_over_processes(loss_sum)) / steps / world_size, None
            if not isfinite(loss):
                raise InputError(f"the loss is not finite in epoch {epoch}: reduce learning_rate, or use float32")
            if epoch % plan.validate_every == 0 or epoch == plan.epochs:
                count = max(len(validation), _MIN_VALIDATION_PATCHES)
                dice = learner.compute_dice(_prefetch(sample_validation_patch, range(rank, count, world_size)))
            is_best = dice is not None and all(dice > (row["dice"] or -1) for row in history)
            history.append({"epoch": epoch, "loss": loss, "learning_rate": learning_rate, "dice": dice})
            if not rank:
                if is_best:  # saved first, so that a kill between the two only repeats the epoch
                    save_checkpoint(folder / BEST_CHECKPOINT, plan, learner.network, history=history, volumes=checksums)
                state = {"history": history, "volumes": checksums, "optimiser": learner.optimiser.state_dict()}
                save_checkpoint(folder / LAST_CHECKPOINT, plan, learner.network, **state)
                write_history()
            suffix = "" if dice is None else f", validation Dice {dice:.4f}" + ", the best so far" * is_best
            report_progress(f"epoch {epoch}/{plan.epochs}: loss {loss:.4f}{suffix}")
    return history


def _split_folds(data: Path, plan: Plan, report_progress: Callable[[str], None]) -> tuple[PatchSampler, PatchSampler]:
    entries = read_labelled_entries(data, report_progress)
    is_validation = assign_stratified_folds([entry.scroll for entry in entries], plan.folds) == plan.fold
    training, validation = list(compress(entries, ~is_validation)), list(compress(entries, is_validation))
    return PatchSampler(training, plan.patch, "training"), PatchSampler(validation, plan.patch, "validation")


def _resume_run(directory: Path, learner: Learner, checksums: list[list[int]]) -> History:
    path = next((directory / name for name in (LAST_CHECKPOINT, BEST_CHECKPOINT) if (directory / name).exists()), None)
    if path is None:
        return []
    checkpoint = load_checkpoint(path)[1]
    plan = convert_to_builtins(asdict(learner.plan))
    changed = [name for name, value in plan.items() if checkpoint["plan"].get(name) != value]
    if changed or checkpoint.get("volumes") != checksums:
        raise InputError(f"{directory} holds a run with different {', '.join(changed) or 'data'}: choose another")
    if "history" not in checkpoint:
        raise InputError(f"{path} is an incomplete checkpoint: it has no 'history'")
    if "optimiser" not in checkpoint:
        if len(checkpoint["history"]) > 1:
            raise InputError(
                f"{directory} has no {LAST_CHECKPOINT} to resume from, and {BEST_CHECKPOINT} would be overwritten"
            )
        return []
    if any(row["dice"] is not None for row in checkpoint["history"]) and not (directory / BEST_CHECKPOINT).exists():
        raise InputError(f"{directory / BEST_CHECKPOINT} is missing: restore it, or predict with {LAST_CHECKPOINT}")
    learner.network.load_state_dict(checkpoint["weights"])
    learner.optimiser.load_state_dict(checkpoint["optimiser"])
    for weight, state in learner.optimiser.state.items():  # the fused step requires the weight's memory layout
        state.update({name: torch.empty_like(weight).copy_(state[name]) for name in ("exp_avg", "exp_avg_sq")})
    return checkpoint["history"]


@contextmanager
def _lock_run_directory(directory: Path, rank: int) -> Iterator[None]:
    """Lock `directory` on rank 0. Every rank raises if that fails or if it holds foreign files."""
    with ExitStack() as stack:
        errors: list[Exception | None] = [None]
        try:
            if rank == 0:
                stack.enter_context(lock_directory(directory))
                has_run = any((directory / name).exists() for name in (BEST_CHECKPOINT, LAST_CHECKPOINT))
                is_own = {
                    HISTORY_FILE: has_signature(directory / HISTORY_FILE, r"\W*epoch\W+loss\W+learning_rate"),
                    CURVES_FILE: True,
                }
                refuse_foreign_files(directory / name for name in is_own if not (has_run and is_own[name]))
        except (InputError, OSError) as error:
            errors = [error]
        if distributed.is_initialized():
            distributed.broadcast_object_list(errors)
        if errors[0] is not None:
            raise errors[0]
        yield


@contextmanager
def _join_process_group(device: str | None) -> Iterator[tuple[torch.device, int, int]]:
    """Yield this process's device, its rank and the world size."""
    if distributed.is_initialized():  # the caller created the group, and destroys it
        on_gpu = device in (None, "cuda") and torch.cuda.is_available()
        name = f"cuda:{torch.cuda.current_device()}" if on_gpu else device or "cpu"
        yield get_device(name), distributed.get_rank(), distributed.get_world_size()
        return
    if not distributed.is_torchelastic_launched():
        yield get_device(device or list_devices()[0]), 0, 1
        return
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"under torchrun, device must be cpu or cuda, got {device}: set CUDA_VISIBLE_DEVICES")
    on_gpus = device != "cpu" and (device is not None or torch.cuda.is_available())
    local_device = get_device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(local_device)
    distributed.init_process_group("nccl" if on_gpus else "gloo")
    try:
        yield local_device, distributed.get_rank(), distributed.get_world_size()
    finally:
        distributed.destroy_process_group()


def _sum_over_processes(values: Tensor) -> Tensor:
    if distributed.is_initialized():
        distributed.all_reduce(values)
    return values


def _prefetch(function: Callable[[int], Any], indices: Iterable[int]) -> Iterator[Any]:
    with ThreadPoolExecutor(_PREFETCH_COUNT) as pool:
        pending: deque[Future[Any]] = deque()
        for index in indices:
            pending.append(pool.submit(function, index))
            if len(pending) > _PREFETCH_COUNT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
