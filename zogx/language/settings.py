"""The options of `zogx finetune`, `evaluate` and `predict`, and the settings that a run stores.

It does not import transformers, so that `zogx --help` works without that.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import math
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from zogx.cli import runs
from zogx.cli.runs import UsageError

_COMMANDS = {
    "finetune": "Fine-tunes a language model with forward passes only, in the memory that"
    " inference takes.",
    "evaluate": "Scores a fine-tuned model on a file, and prints one JSON object of metrics.",
    "predict": "Prints a fine-tuned model's answer to each row, as a line of JSON with the key"
    ' "prediction".',
}
BUILT_IN = "built-in"
# On a resume, files may move, since their rows are compared and the reward is measured again.
_MAY_CHANGE = "steps", "data", "eval_data", "no_quoting", "report_to", "reward", "reward_weights"


@dataclasses.dataclass
class Settings:
    """The options of `zogx finetune` that a run stores."""

    model: str = "distilbert/distilgpt2"
    data: str | None = None
    eval_data: str | None = None
    no_quoting: bool = False
    steps: int = 500
    batch: int = 16
    accumulate: int = 1
    lora: int | None = None
    bf16: bool = False
    fsdp: bool = False
    text_column: str | None = None
    label_column: str | None = None
    completion_column: str | None = None
    template: str | None = None
    labels: str | None = None
    max_length: int | None = None
    reward: list[str] | None = None
    reward_weights: list[float] | None = None
    max_new_tokens: int | None = None
    stop: list[str] | None = None
    anchor: float = 0.0
    method: str = "auto"
    lr: float | None = None
    sigma: float | None = None
    pairs: int | None = None
    report_to: str | None = None
    seed: int = 0

    @property
    def new_tokens(self) -> int:
        """The length of the longest completion for --reward."""
        return self.max_new_tokens or (4 if self.reward == [BUILT_IN] else 64)


def _above_zero(parse: type, most: float = 2**24 - 1) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 1e-37 <= (value := parse(text)) <= most:
            raise argparse.ArgumentTypeError(f"is {text}; it must be above 0, and at most {most:g}")
        return value

    return number


def _weights(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, weights := [float(part) for part in text.split(",")])):
            return weights
    raise argparse.ArgumentTypeError(f"is {text}; give a number for each --reward, as in 1,0.2")


def _with_line_breaks(text: str) -> str:
    return text.replace("\\n", "\n")  # a shell passes \n as two characters


def add_commands(commands: Any) -> None:
    """Adds the three commands to argparse's subparsers. None is imported until it runs."""
    finetune, evaluate, predict = (
        commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()
    )
    _add_training_options(finetune)
    runs.add_shared_options(finetune)
    finetune.set_defaults(run=_finetune)
    _add_inference_options(evaluate)
    add = evaluate.add_argument
    add("--reward", action="append", metavar="FILE.py:FUNCTION", help="for a run that used one")
    add("--reward-weights", type=_weights, metavar="W,W", help="by default those of the run")
    evaluate.set_defaults(run=lambda options: _inference().evaluate(options))
    _add_inference_options(predict)
    predict.set_defaults(run=lambda options: _inference().predict(options))


def _finetune(options: argparse.Namespace) -> int:
    runs.require("finetune", "transformers", "accelerate", "peft", "matplotlib")
    return importlib.import_module("zogx.language.finetune").run(options)


def _inference() -> Any:
    runs.require("finetune", "transformers", "peft")
    return importlib.import_module("zogx.language.inference")


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    add, count, real = parser.add_argument, _above_zero(int), _above_zero(float, 1e38)
    add("--model", help=f"a name on the hub or a folder; {Settings.model} by default")
    add("--data", help="a JSON, JSON Lines, CSV, TSV or Parquet file, or NAME[:CONFIG] on the hub")
    add("--eval-data", help="by default a tenth of --data, and at most 400 rows, is held out")
    _add_no_quoting(parser)
    add("--steps", type=count, help="500 by default, and 100 with --reward")
    add("--batch", type=count, help="rows in a step on each process; 16, and 8 with --reward")
    add("--accumulate", type=count, metavar="N", help="so many batches make one step")
    add("--lora", type=count, metavar="RANK", help="train adapters only")
    add("--bf16", action="store_true", default=None, help="half the memory, and a noisier loss")
    add("--fsdp", action="store_true", default=None, help="shard the model, under torchrun")
    add("--text-column", help="the prompt, or the text to classify or to learn")
    add("--label-column", help="the class to choose")
    add("--completion-column", help="the answer to write")
    add("--template", type=_with_line_breaks, help="makes the prompt, as in '{text} It was'")
    add("--labels", help="the words for the label column's sorted values, as in terrible,great")
    add("--max-length", type=count, help="in tokens; 1,024 by default, or the model's limit")
    add(
        "--reward",
        action="append",
        nargs="?",
        const=BUILT_IN,
        metavar="FILE.py:FUNCTION",
        help="raise this reward for the model's completions, or the sum of several; with no value,"
        " it runs a built-in task",
    )
    add("--reward-weights", type=_weights, metavar="W,W", help="a factor for each --reward")
    add("--stop", action="append", type=_with_line_breaks, help="this text ends a completion")
    add("--anchor", type=float, metavar="SHARE", help="pull the weights back by this in each step")
    add("--max-new-tokens", type=count, help="the longest completion for --reward; 64 by default")
    add(
        "--method",
        choices=("auto", "guided", "noise"),
        help="auto, the default, is guided if the model suits it and there is no --lr",
    )
    add("--lr", type=real, help="a constant rate: of the noise, unless --method is guided")
    add("--sigma", type=real, help="the size of the noise, with --lr; 0.001 by default")
    add("--pairs", type=count, help="of members in a step with noise; 1, and more with --reward")
    add("--report-to", metavar="NAME", help="tensorboard, wandb or another logger of transformers")


def _add_inference_options(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, _above_zero(int)
    add("folder", type=Path, metavar="RUN_FOLDER", help="the run's --out, or its model/ alone")
    add("--data", required=True, help="a file or a name, as for `zogx finetune`")
    _add_no_quoting(parser)
    add("--model", help="the base of a --lora run, if it has moved")
    add("--batch", type=count, default=16, help="rows in a forward pass; 16 by default")
    add("--max-new-tokens", type=count, help="the longest completion; 256, or that of --reward")
    runs.add_device(parser)


def _add_no_quoting(parser: argparse.ArgumentParser) -> None:
    text = "quotes in the table are plain characters, as in GLUE's files"
    parser.add_argument("--no-quoting", action="store_true", default=None, help=text)


def check_reward(given: list[str] | None, recorded: list[str] | None) -> None:
    """Asks for a run's reward again, since only the command line may name Python to run."""
    used_files = recorded not in (None, [BUILT_IN])
    if given and not used_files and given != recorded:
        raise UsageError(f"--reward is {given[-1]}, but this run used no such file; leave it out")
    if recorded and used_files and not given:
        raise UsageError(
            "this run used a reward function, and zogx runs only the Python that you name. If you"
            " trust what the run recorded, add"
            + "".join(f" --reward {shlex.quote(str(name))}" for name in recorded)
        )


def weights_of(options: argparse.Namespace, saved: Mapping[str, Any]) -> list[float] | None:
    """Returns the rewards' weights. A run's own hold only for its own rewards, in their order."""
    weights, names = options.reward_weights, options.reward or saved.get("reward") or []
    if weights is None and (weights := saved.get("reward_weights")):
        given = [name.rpartition(":")[2] for name in names]
        if given != [name.rpartition(":")[2] for name in saved["reward"]]:
            raise UsageError(
                f"this run weighed {saved['reward']} by {weights}; for other rewards, or another"
                " order, give --reward-weights too"
            )
    if weights and len(weights) != len(names):
        raise UsageError(
            f"--reward-weights is {weights}; give a number for each of the {len(names)} --reward"
        )
    return weights


def settings_from(options: argparse.Namespace, record: Mapping[str, Any]) -> Settings:
    """Returns the given options, over the settings in the record of a run that is resumed."""
    if saved := record.get("settings", {}):
        check_reward(options.reward, saved["reward"])
    may_change = (*_MAY_CHANGE, "model") if saved.get("lora") else _MAY_CHANGE
    given = runs.given_flags(options, Settings)
    given["reward_weights"] = weights_of(options, saved)
    runs.refuse_changes(given, saved, may_change)
    defaults = {"steps": 100, "batch": 8} if "reward" in given else {}
    settings = Settings(**{**defaults, **saved, **given})
    _check(settings)
    return settings


def _check(settings: Settings) -> None:
    if not settings.data and settings.reward != [BUILT_IN]:
        raise UsageError("give --data; or --reward with no value, for a built-in task")
    if settings.data and BUILT_IN in (settings.reward or ()):
        raise UsageError("--reward needs a FILE.py:FUNCTION for your --data")
    if not 0 <= settings.seed < 2**32:
        raise UsageError(f"--seed is {settings.seed}; it must be at least 0 and below 2**32")
    if not 0 <= settings.anchor < 1:
        raise UsageError(f"--anchor is {settings.anchor}; give a share below 1, such as 0.005")
    if "" in (settings.stop or ()):
        raise UsageError("--stop is empty; give the text that ends a completion")
    needs = {"sigma": "lr", "max_new_tokens": "reward", "stop": "reward", "anchor": "reward"}
    for name, needed in needs.items():
        if getattr(settings, name) and not getattr(settings, needed):
            raise UsageError(f"{runs.flag(name)} needs {runs.flag(needed)} too")
    for name in ("sigma", "pairs", "reward", "fsdp"):
        if getattr(settings, name) and settings.method == "guided":
            raise UsageError(
                f"{runs.flag(name)} needs noise in the weights; leave out --method guided"
            )
    has_mask = "{mask}" in (settings.template or "")
    if has_mask and settings.reward:
        raise UsageError("{mask} is for labels; take it out of --template")
    if settings.completion_column and (settings.label_column or settings.labels or has_mask):
        raise UsageError("--completion-column does not go with --label-column, --labels or {mask}")
    for name in ("labels", "label_column", "completion_column", "fsdp"):
        if getattr(settings, name) and settings.reward:
            raise UsageError(f"{runs.flag(name)} does not go with --reward; leave it out")
