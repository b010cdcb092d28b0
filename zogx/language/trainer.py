"""transformers' training loop, with each backward pass replaced by forward passes."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate.hooks import remove_hook_from_module
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import align_module_device
from torch import Tensor, nn

import zogx
from zogx.guards import in_eval_mode
from zogx.language import sharding
from zogx.population import Population, losses_of
from zogx.population.sharded import reshard

Groups = list[dict[str, Any]]
Part = tuple[Callable[[], Tensor], Tensor | None]  # a micro-batch's closure, and its scored tokens
# Every private method of transformers' Trainer that zogx's trainers override or call, with the
# reason. tests/language/test_transformers_private.py fails by name if one changes, or is left out.
TRANSFORMERS_PRIVATE = {
    "_save_optimizer_and_scheduler": "saves the shards",
    "_load_optimizer_and_scheduler": "loads the optimizer's shards",
    "_load_from_checkpoint": "loads the model's shards",
    "_load_best_model": "loads the best model's shards",
    "_issue_warnings_after_load": "loads the weights that were saved under other names",
    "_prepare_inputs": "moves a batch to the device",
    "_save_checkpoint": "lets the command report a full disk in one line",
}


def last_complete_checkpoint(folder: str | Path) -> Path | None:
    """Returns the last complete checkpoint, if any. The Trainer writes its state file last."""
    steps: dict[Path, int] = {}
    for state in Path(folder).glob("checkpoint-*/trainer_state.json"):
        with contextlib.suppress(ValueError):
            steps[state.parent] = json.loads(state.read_bytes())["global_step"]
    return max(steps, key=steps.__getitem__, default=None)


class ShardedCheckpoints(transformers.Trainer):
    """Saves and loads the checkpoints of a sharded model. It leaves the others to transformers."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not sharding.is_sharded(self.model):
            return super().save_model(output_dir, _internal_call)
        if _internal_call and self.is_in_train and not self.args.save_only_model:
            return None  # the weights are saved with the optimizer
        sharding.save_pretrained(self.model, folder := output_dir or self.args.output_dir)
        if self.processing_class is not None and self.args.should_save:
            self.processing_class.save_pretrained(folder)
        return self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not sharding.is_sharded(self.model):
            return super()._save_optimizer_and_scheduler(output_dir)
        sharding.save_checkpoint(self.model, self.optimizer.state_dict(), output_dir)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))
        return None

    def _issue_warnings_after_load(self, result: Any) -> None:
        """Loads the weights that transformers saves under other names, such as those of experts."""
        model = self.model
        if not (result.unexpected_keys and isinstance(model, transformers.PreTrainedModel)):
            return super()._issue_warnings_after_load(result)
        saved = type(model).from_pretrained(self._folder_to_load, dtype=model.dtype)
        return super()._issue_warnings_after_load(model.load_state_dict(saved.state_dict(), False))

    def _load_from_checkpoint(self, folder: str, model: Any = None) -> None:
        self._folder_to_load = folder
        if sharding.has_shards(folder):
            return sharding.load_weights(self.model, folder)
        if sharding.is_sharded(self.model):
            raise ValueError(
                f"{folder} has no shards; resume it without FSDP, or start from its model"
            )
        return super()._load_from_checkpoint(folder, model)

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if not (folder and sharding.has_shards(folder)):
            return super()._load_optimizer_and_scheduler(folder)
        sharding.load_optimizer(self.optimizer, folder)
        schedule = torch.load(Path(folder, "scheduler.pt"), weights_only=True)
        return self.lr_scheduler.load_state_dict(schedule)

    def _load_best_model(self) -> None:
        self._folder_to_load = self.state.best_model_checkpoint
        if not sharding.is_sharded(self.model):
            return super()._load_best_model()
        return self._load_from_checkpoint(self.state.best_model_checkpoint)


class _Stepper(AcceleratedOptimizer):
    """Holds what a step's micro-batches give, until the loop calls `step()`.

    With noise, that call tells the members' summed losses. For Guided it has nothing left to do:
    the loop wants the loss first, so the last micro-batch takes the step.
    """

    def __init__(self, optimizer: zogx.optim.Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)
        self.is_guided = isinstance(optimizer, zogx.optim.Guided)
        self.losses: Any = 0
        self._waiting: list[Part] = []

    def add_guided(self, part: Part, parts: int) -> Tensor:
        """Returns the step's whole loss with the last of its `parts`, and 0 until then."""
        self._waiting.append(part)
        if len(self._waiting) < parts:
            return torch.zeros(())
        waiting, self._waiting = self._waiting, []
        return self.optimizer.step(*zip(*waiting))

    def step(self, closure: None = None) -> None:
        if not self.is_guided:
            losses, self.losses = self.losses, 0
            self.optimizer.tell(losses)


class Trainer(ShardedCheckpoints):
    """transformers' ``Trainer``, with forward passes only.

    The model runs in ``eval()`` mode. Schedules, evaluation, callbacks, PEFT, ``torchrun`` and
    checkpoints work as they always do. So does FSDP2 with noise in the weights, whether
    ``args.fsdp`` asks for it or ``fully_shard`` has wrapped the model.

    Args:
        method: ``"guided"`` trains by :class:`zogx.optim.Guided`, and ``"noise"`` by
            :class:`zogx.optim.SGD`. ``"auto"`` is guided if the model suits it and there are no
            ``zogx_args``. It prints its choice, and a resumed run keeps the one that it began with.
        zogx_args: Keywords of that optimizer, where ``seed`` is ``args.seed`` by default. For
            noise, ``memory`` is ``"inference"`` by default. With a ``sigma``, the rate is
            ``args.learning_rate``. Without one, :func:`zogx.calibrate` chooses both on the first
            batch. For another of zogx's optimizers, pass ``optimizers=(optimizer, None)`` instead.

    Example:
        >>> import transformers
        >>> from zogx.integrations.transformers import Trainer
        >>> config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
        >>> rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        >>> args = transformers.TrainingArguments("out", max_steps=3, use_cpu=True)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> trainer = Trainer(model, args, train_dataset=rows)
        >>> trainer.train().global_step  # doctest: +ELLIPSIS
        zogx trains by the guided method...
        3
    """

    _DEFAULTS: Mapping[str, Any] = {"memory": "inference"}
    _GUIDED_DEFAULTS: Mapping[str, Any] = {}
    optimizer: Any

    def __init__(
        self,
        model: nn.Module | None = None,
        args: Any = None,
        *others: Any,
        method: str = "auto",
        zogx_args: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        args = args or transformers.TrainingArguments("tmp_trainer")
        if method not in ("auto", "guided", "noise"):
            raise ValueError(f"method is {method!r}; choose 'auto', 'guided' or 'noise'")
        _refuse_what_cannot_work(args)
        if args.fsdp:
            blocks = args.fsdp_config.get("transformer_layer_cls_to_wrap")
            args = _without_fsdp(args)
            if model is None:
                raise TypeError("fsdp does not work with model_init; pass the model")
            _share_first_ranks_weights(model, args.device)
            sharding.shard(model, args.device, blocks)
        super().__init__(model, args, *others, **keywords)
        self._method = method
        self._given = dict(zogx_args or {})
        for_noise = {} if method == "guided" else self._given
        self._noise_keywords = {"seed": args.seed, **self._DEFAULTS, **for_noise}
        self._checkpoint: Any = None
        # Is told of each pass, which is one batch under one set of weights, scored or completed.
        self.on_passes: Callable[[int], None] = lambda count: None
        self._check_settings()
        _bring_adapters_to(self.args.device, self.model)
        # DDP would keep a buffer for each gradient. In this mode accelerate leaves it out.
        prepare = self.accelerator.prepare_model
        self.accelerator.prepare_model = functools.partial(prepare, evaluation_mode=True)

    def _check_settings(self) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.accelerator.scaler:
            raise ValueError("accelerate is set up for DeepSpeed, FSDP or fp16; use plain torchrun")
        if self.args.n_gpu > 1:
            raise ValueError(
                f"one process would spread each batch over {self.args.n_gpu} GPUs; launch with"
                " torchrun, or pick one with CUDA_VISIBLE_DEVICES"
            )
        needs_shards = self.args.load_best_model_at_end and sharding.is_sharded(self.model)
        if needs_shards and self.args.save_only_model:
            raise ValueError("under FSDP, load_best_model_at_end needs save_only_model=False")
        given = self.optimizer or self.optimizer_cls_and_kwargs
        if given and (self._given or not isinstance(given, zogx.optim.Optimizer)):
            raise TypeError("pass either zogx_args, or one of zogx.optim in `optimizers`")
        keywords = self._noise_keywords
        for name in ("lr", "parallel", "process_group", "weight_decay"):
            if name in keywords:
                raise TypeError(
                    f"{name} comes from the TrainingArguments; take it out of zogx_args"
                )
        zogx.optim.SGD([torch.ones(1)], 0, **{"sigma": 1, **keywords, "log": None})  # checks them
        for name in () if "sigma" in keywords else ("shaping", "momentum"):
            if keywords.get(name) not in (self._DEFAULTS.get(name), 0):
                raise ValueError(
                    f"calibration does not allow for {name}={keywords[name]!r}; give a sigma in"
                    " zogx_args too, and a learning_rate"
                )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            last = last_complete_checkpoint(self.args.output_dir)
            resume_from_checkpoint = str(last) if last else True
        self._checkpoint = resume_from_checkpoint
        self._begin()
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _begin(self) -> None:
        """Lets a subclass see the model before the loop loads the checkpoint."""

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        if self.optimizer is None:
            self._start_alike()
            self.optimizer = self._guided_optimizer() or self._noise_optimizer()
        if isinstance(self.optimizer, zogx.optim.Optimizer):  # and not wrapped by an earlier call
            self._unwrapped = self.optimizer
        self.optimizer = self._stepper = _Stepper(self._unwrapped)
        return self.optimizer

    def _start_alike(self) -> None:
        """Gives all ranks the first one's weights."""
        reshard(self.model.modules())
        if self._group is not None:
            _share_first_ranks_weights(self.model, self.args.device)

    @property
    def _group(self) -> Any:
        has_ranks = self.args.world_size > 1 or sharding.is_sharded(self.model)
        return dist.group.WORLD if has_ranks else None

    def _say(self, line: str) -> None:
        if self.is_world_process_zero():
            print(line, flush=True)

    def _saved_state(self) -> dict[str, Any]:
        """Returns the optimizer's state in the checkpoint that the loop is about to load."""
        if not self._checkpoint or not (path := Path(self._checkpoint, "optimizer.pt")).exists():
            return {}
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)

    def _guided_optimizer(self) -> zogx.optim.Guided | None:
        """Returns Guided, or None if the run needs noise in the weights. "auto" prints which."""
        began_with = self._saved_state().get("zogx", {}).get("optimizer")
        wants_noise = self._method == "noise" or (self._method == "auto" and self._given)
        if began_with == "Guided" and wants_noise:
            raise ValueError(f"the run in {self._checkpoint} began as guided; pass method='guided'")
        if self._method == "noise":
            return None
        try:
            if self._method == "auto" and self._given:
                raise ValueError(f"its settings are given: {', '.join(self._given)}")
            if began_with not in (None, "Guided"):
                raise ValueError("this run began with noise in the weights")
            keywords = {"seed": self.args.seed, **self._GUIDED_DEFAULTS, **self._given}
            optimizer = zogx.optim.Guided(self.model, process_group=self._group, **keywords)
            self._max_positions = optimizer.max_positions
            if not began_with:
                batches, items = self._first_batches()
                parts = [self._guided_part(self.model, x, items, len(batches)) for x in batches]
                with in_eval_mode(self.model):
                    _try_out(optimizer, parts)
        except ValueError as error:
            if self._method == "guided" or began_with == "Guided":
                raise
            self._say(f"zogx trains by noise in the weights, since {str(error).split('; ')[0]}")
            return None
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        rate = "the rate that is given" if self._given.get("lr") else "rates that it measures"
        decay = ", with no weight decay" if self.args.weight_decay else ""
        self._say(
            f"zogx trains by the guided method, at {rate}: {count} matrices in the upper blocks,"
            f" and neither the head nor the embeddings{decay}"
        )
        return optimizer

    def _noise_optimizer(self) -> zogx.optim.SGD:
        keywords = dict(self._noise_keywords)
        if self._group is not None:
            keywords |= {"process_group": self._group, "parallel": "data"}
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
                    named = {"params": params, "names": [names[p] for p in params]}
                    parts.append({**group, **named, "weight_decay": decay})
        return parts

    def _saved_groups(self) -> Groups:
        """Returns the parameter groups of the checkpoint whose rates the loop is about to load."""
        folder = self._checkpoint
        saved = self._saved_state().get("param_groups", [])
        params = dict(self.model.named_parameters())
        if not all("names" in group and params.keys() >= set(group["names"]) for group in saved):
            raise ValueError(f"{folder} is not from a calibrated run of this model; give its sigma")
        return [{"params": [params[name] for name in group["names"]]} for group in saved]

    def _first_batches(self) -> tuple[list[Any], Any]:
        """Returns the micro-batches of a step, and the number of their labels."""
        count, device = self.args.gradient_accumulation_steps, self.args.device
        return self.get_batch_samples(iter(self.get_train_dataloader()), count, device)

    def _calibrated_groups(self) -> Groups:
        if not self.state.max_steps:
            raise RuntimeError("calibration needs the run's length; let train() make the optimizer")
        self._say("calibrating the noise, which takes some dozens of forward passes")
        first = self._first_batches()
        with in_eval_mode(self.model), self.accelerator.autocast():
            groups = self._calibrate(*first)
        self._say(f"zogx chose these rates for {self.state.max_steps} steps:")
        for group in groups:
            self._say(f"  lr {group['lr']:.1e}  sigma {group['sigma']:.1e}  {group['kind']}")
        return groups

    def _calibrate(self, batches: list[Any], items: Any) -> Groups:
        losses = [self._loss(self.model, inputs, items, len(batches)) for inputs in batches]
        shared = {k: v for k, v in self._noise_keywords.items() if k in ("num_samples", "method")}
        return self._calibrate_on(lambda: sum(loss().double() for loss in losses), **shared)

    def _calibrate_on(self, loss: Callable[[], Any], **keywords: Any) -> Groups:
        def closure() -> Tensor:
            return self.accelerator.reduce(loss(), "mean")

        steps, seed = self.state.max_steps, self.args.seed
        return zogx.calibrate(self.model, closure, steps=steps, seed=seed, **keywords)

    def _loss(self, model: nn.Module, inputs: Any, items: Any, parts: int) -> Callable[[], Tensor]:
        """Returns a function for one micro-batch's share of the loss, when a step has `parts`."""
        inputs = self._prepare_inputs(inputs)
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        counts_items = self.model_accepts_loss_kwargs and items is not None
        if is_scaled is None:
            is_scaled = counts_items or self.compute_loss_func is not None

        def loss() -> Tensor:
            self.on_passes(1)
            with self.compute_loss_context_manager():  # a copy, since the labels may be popped
                value = self.compute_loss(model, dict(inputs), num_items_in_batch=items)
            if counts_items:  # a step with no label at all would give 0 / 0
                value = torch.where(torch.as_tensor(items) > 0, value, 0.0)
            return value if is_scaled else value.double() / parts

        return loss

    def _guided_part(self, model: nn.Module, inputs: Any, items: Any, parts: int) -> Part:
        return self._loss(model, inputs, items, parts), _labelled_positions(model, inputs)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        items, parts = num_items_in_batch, self.current_gradient_accumulation_steps
        with in_eval_mode(model):
            if self._stepper.is_guided:
                part = self._guided_part(model, inputs, items, parts)
                losses = self._stepper.add_guided(part, parts)
            else:
                losses = self._member_losses(self._unwrapped.ask(), model, inputs, items)
                self._stepper.losses += losses
        return losses.mean().to(self.args.device, torch.float32)

    def _member_losses(self, population: Population, model: Any, inputs: Any, items: Any) -> Tensor:
        parts = self.current_gradient_accumulation_steps
        return losses_of(population, self._loss(model, inputs, items, parts))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.pop("grad_norm", None)  # it would always be 0
        super().log(logs, *args, **kwargs)


def _labelled_positions(model: Any, inputs: Any) -> Tensor | None:
    """Marks the tokens whose outputs transformers' loss reads, if there is a label for each."""
    labels = inputs.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim != 2:
        return None
    generates = getattr(model, "can_generate", bool)()
    is_causal = generates and not getattr(model.config, "is_encoder_decoder", False)
    return (labels != -100).roll(-is_causal, 1)


def _try_out(optimizer: zogx.optim.Guided, parts: list[Part]) -> None:
    """Takes a step at a rate of 0, which raises a ValueError if the model does not suit."""
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    optimizer.step(*zip(*parts))
    for group, rate in zip(optimizer.param_groups, rates):
        group["lr"] = rate


def _is_offloaded(module: nn.Module) -> bool:
    return any(param.is_meta and param.requires_grad for param in module.parameters())


def _bring_adapters_to(device: torch.device, model: Any) -> None:
    """Moves offloaded LoRA adapters to the device, and initialises those that have no values.

    PEFT puts the adapters of an offloaded layer on the meta device, where they cannot be trained.
    """
    for layer in model.modules():
        for name in getattr(layer, "lora_A", ()):
            parts = layer.lora_A[name], layer.lora_B[name]
            for part in filter(_is_offloaded, parts):
                with align_module_device(part):
                    values = part.state_dict()
                remove_hook_from_module(part)
                part.load_state_dict(values, assign=True)
            is_new = any(map(_is_offloaded, parts))
            if is_new and (how := model.peft_config[name].init_lora_weights) in (True, "gaussian"):
                for part in parts:
                    part.to_empty(device=device)
                layer.reset_lora_parameters(name, how)
    if hasattr(model, "get_base_model") and any(param.is_meta for param in model.parameters()):
        model.hf_device_map = {}  # without this, PEFT offloads again when it loads a checkpoint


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
