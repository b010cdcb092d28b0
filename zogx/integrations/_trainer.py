"""transformers' training loop, with each backward pass replaced by the members' losses."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn

import zogx
from zogx.integrations import _adapters, _sharding
from zogx.integrations._checkpoints import ShardedCheckpoints, last_whole
from zogx.integrations._evaluation import in_eval_mode, losses_of

Groups = list[dict[str, Any]]


class _Telling(AcceleratedOptimizer):
    """Makes the `step()` that the loop calls after its micro-batches tell their summed losses."""

    losses: Any = 0

    def step(self, closure: None = None) -> None:
        losses, self.losses = self.losses, 0
        self.optimizer.tell(losses)


def _refuse_what_cannot_work(args: Any) -> None:
    optim = getattr(args.optim, "value", args.optim)
    reasons = {
        "deepspeed": "it is built around the backward pass",
        "fp16": "it scales gradients, so use bf16, or load the model in float16",
        "neftune_noise_alpha": "members run in eval() mode, where it does nothing",
    }
    for name, reason in reasons.items():
        if value := getattr(args, name, None):
            raise ValueError(f"{name}={value!r} does not work without gradients: {reason}")
    if optim not in ("adamw_torch", "adamw_torch_fused", "sgd"):
        raise ValueError(
            f"optim={optim!r} would have no effect, as zogx.optim.SGD is used; omit it"
        )


def _share_first_ranks_weights(model: nn.Module, device: torch.device) -> None:
    """Broadcasts rank 0's weights as DDP does, since each rank may have drawn its own head."""
    for param in model.parameters():
        if param.requires_grad and not hasattr(param, "to_local"):
            dist.broadcast(values := param.detach().to(device, copy=True), 0)
            if not torch.equal(values.to(param.device), param):  # a write would copy a mapped file
                param.detach().copy_(values)


def _without_fsdp(args: Any) -> Any:
    """Hides the FSDP settings from accelerate.

    accelerate would shard after the optimizer is made, and gather the whole model to save it.
    """
    if args.world_size < 2 and not dist.is_initialized():
        raise ValueError("fsdp needs several processes; launch with torchrun")
    for name in ("cpu_offload", "cpu_ram_efficient_loading", "min_num_params", "xla"):
        if args.fsdp_config.get(name):
            raise ValueError(
                f"fsdp_config has {name}; leave out fsdp, and call fully_shard yourself"
            )
    args = copy.copy(args)
    args.fsdp = args.fsdp_plugin_args = None
    return args


class Trainer(ShardedCheckpoints):
    """transformers' ``Trainer``, with forward passes only.

    Each micro-batch is evaluated for each member, in ``eval()`` mode. Schedules, evaluation,
    callbacks, PEFT, ``torchrun`` and checkpoints work as they always do. So does FSDP2, whether
    ``args.fsdp`` asks for it or ``fully_shard`` has wrapped the model.

    Args:
        zogx_args: Keywords of :class:`zogx.optim.SGD`. ``memory`` is ``"inference"`` by default,
            and ``seed`` is ``args.seed``. With a ``sigma``, the rate is ``args.learning_rate``.
            Without one, :func:`zogx.calibrate` chooses both on the first batch. For another of
            zogx's optimizers, pass ``optimizers=(optimizer, None)`` instead.

    Example:
        >>> import transformers
        >>> from zogx.integrations.transformers import Trainer
        >>> config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
        >>> rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        >>> args = transformers.TrainingArguments("out", max_steps=3, use_cpu=True)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> trainer = Trainer(model, args, train_dataset=rows)
        >>> trainer.train().global_step  # doctest: +ELLIPSIS
        zogx chose these rates ...
        3
    """

    _DEFAULTS: Mapping[str, Any] = {"memory": "inference"}
    optimizer: Any

    def __init__(
        self,
        model: nn.Module | None = None,
        args: Any = None,
        *others: Any,
        zogx_args: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        args = args or transformers.TrainingArguments("tmp_trainer")
        _refuse_what_cannot_work(args)
        if args.fsdp:
            blocks, args = (
                args.fsdp_config.get("transformer_layer_cls_to_wrap"),
                _without_fsdp(args),
            )
            if model is None:
                raise TypeError("fsdp does not work with model_init; pass the model")
            _share_first_ranks_weights(model, args.device)
            _sharding.shard(model, args.device, blocks)
        super().__init__(model, args, *others, **keywords)
        self._keywords = {"seed": args.seed, **self._DEFAULTS, **(zogx_args or {})}
        self._checkpoint: Any = None
        self._check(bool(zogx_args))
        _adapters.bring_to(self.args.device, self.model)
        # DDP would keep a buffer for each gradient. In this mode accelerate leaves it out.
        prepare = self.accelerator.prepare_model
        self.accelerator.prepare_model = functools.partial(prepare, evaluation_mode=True)

    def _check(self, has_keywords: bool) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.accelerator.scaler:
            raise ValueError("accelerate is set up for DeepSpeed, FSDP or fp16; use plain torchrun")
        if self.args.n_gpu > 1:
            raise ValueError(
                f"one process would spread each batch over {self.args.n_gpu} GPUs; launch with"
                " torchrun, or pick one with CUDA_VISIBLE_DEVICES"
            )
        needs_shards = self.args.load_best_model_at_end and _sharding.is_sharded(self.model)
        if needs_shards and self.args.save_only_model:
            raise ValueError("under FSDP, load_best_model_at_end needs save_only_model=False")
        given = self.optimizer or self.optimizer_cls_and_kwargs
        if given and (has_keywords or not isinstance(given, zogx.optim.Optimizer)):
            raise TypeError("pass either zogx_args, or one of zogx.optim in `optimizers`")
        if own := sorted({"lr", "weight_decay", "process_group", "parallel"} & set(self._keywords)):
            raise TypeError(f"{own[0]} comes from the TrainingArguments; take it out of zogx_args")
        zogx.optim.SGD([torch.ones(1)], 0, **{"sigma": 1, **self._keywords, "log": None})  # checks
        if "sigma" not in self._keywords:
            for name in ("shaping", "momentum"):
                if (
                    self._keywords.get(name) != self._DEFAULTS.get(name)
                    and self._keywords[name] != 0
                ):
                    raise ValueError(
                        f"calibration does not allow for {name}={self._keywords[name]!r}; give a"
                        " sigma in zogx_args too, and a learning_rate"
                    )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True and (last := last_whole(self.args.output_dir)[1]):
            resume_from_checkpoint = str(last)
        self._checkpoint = resume_from_checkpoint
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        if self.optimizer is None:
            self.optimizer = self._new_optimizer()
        if isinstance(self.optimizer, zogx.optim.Optimizer):
            self.optimizer = self._telling = _Telling(self.optimizer, device_placement=False)
        self._telling.losses = 0
        return self.optimizer

    def _new_optimizer(self) -> zogx.optim.SGD:
        _sharding.reshard(self.model)
        keywords = dict(self._keywords)
        if self.args.world_size > 1 or _sharding.is_sharded(self.model):
            keywords |= {"process_group": dist.group.WORLD, "parallel": "data"}
            _share_first_ranks_weights(self.model, self.args.device)
        if "sigma" in keywords:
            groups: Groups = [{"params": list(self.model.parameters())}]
        else:
            groups, keywords["sigma"] = self._saved_groups() or self._calibrated_groups(), 1.0
        return zogx.optim.SGD(self._with_decay(groups), self.args.learning_rate, **keywords)

    def _with_decay(self, groups: Groups) -> Groups:
        """Groups the parameters by weight decay. Biases and norms have none, as in transformers."""
        if not self.args.weight_decay:
            return groups
        names = {param: name for name, param in self.model.named_parameters()}
        decayed, parts = set(self.get_decay_parameter_names(self.model)), []
        for group in groups:
            for decay in (self.args.weight_decay, 0.0):
                if params := [p for p in group["params"] if (names[p] in decayed) == bool(decay)]:
                    own = {"params": params, "names": [names[p] for p in params]}
                    parts.append({**group, **own, "weight_decay": decay})
        return parts

    def _saved_groups(self) -> Groups:
        """Returns the parameter groups of the checkpoint whose rates the loop is about to load."""
        folder = self._checkpoint
        if not folder or not (path := Path(folder, "optimizer.pt")).exists():
            return []
        saved = torch.load(path, map_location="cpu", weights_only=True)["param_groups"]
        params = dict(self.model.named_parameters())
        if not all("names" in group and params.keys() >= set(group["names"]) for group in saved):
            raise ValueError(f"{folder} is not from a calibrated run of this model; give its sigma")
        return [{"params": [params[name] for name in group["names"]]} for group in saved]

    def _calibrated_groups(self) -> Groups:
        if not self.state.max_steps:
            raise RuntimeError("calibration needs the run's length; let train() make the optimizer")
        batches = iter(self.get_train_dataloader())
        first = self.get_batch_samples(
            batches, self.args.gradient_accumulation_steps, self.args.device
        )
        with in_eval_mode(self.model), self.accelerator.autocast():
            groups = self._calibrate(*first)
        if self.is_world_process_zero():
            print("zogx chose these rates for", self.state.max_steps, "steps:")
            for group in groups:
                print(f"  lr {group['lr']:.1e}  sigma {group['sigma']:.1e}  {group['kind']}")
        return groups

    def _calibrate(self, batches: list[Any], items: Any) -> Groups:
        losses = [self._loss(self.model, inputs, items, len(batches)) for inputs in batches]
        shared = {k: v for k, v in self._keywords.items() if k in ("num_samples", "method")}
        return self._calibrate_on(lambda: sum(loss().double() for loss in losses), **shared)

    def _calibrate_on(self, loss: Callable[[], Any], **keywords: Any) -> Groups:
        def closure() -> Tensor:
            return self.accelerator.reduce(loss(), "mean")

        steps, seed = self.state.max_steps, self.args.seed
        return zogx.calibrate(self.model, closure, steps=steps, seed=seed, **keywords)

    def _loss(self, model: nn.Module, inputs: Any, items: Any, parts: int) -> Callable[[], Tensor]:
        """One micro-batch's share of a step's loss."""
        inputs = self._prepare_inputs(inputs)
        is_shared_out = getattr(self, "loss_is_scaled_for_ga", None)
        counts_items = self.model_accepts_loss_kwargs and items is not None
        if is_shared_out is None:
            is_shared_out = counts_items or self.compute_loss_func is not None

        def loss() -> Tensor:
            with self.compute_loss_context_manager():  # a copy, since the labels may be popped
                whole = self.compute_loss(model, dict(inputs), num_items_in_batch=items)
            if counts_items:  # a step with no label at all would give 0 / 0
                whole = torch.where(torch.as_tensor(items) > 0, whole, 0.0)
            return whole if is_shared_out else whole.double() / parts

        return loss

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        with in_eval_mode(model):
            losses = self._member_losses(
                self._telling.optimizer.ask(), model, inputs, num_items_in_batch
            )
        self._telling.losses += losses
        return losses.mean().to(self.args.device, torch.float32)

    def _member_losses(
        self, population: zogx.optim.Population, model: nn.Module, inputs: Any, items: Any
    ) -> Tensor:
        parts = self.current_gradient_accumulation_steps
        return losses_of(population, self._loss(model, inputs, items, parts))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.pop("grad_norm", None)  # it would always be 0
        super().log(logs, *args, **kwargs)
