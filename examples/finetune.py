"""Fine-tunes a Hugging Face causal language model in a plain loop, and logs its steps for replay.

    python examples/finetune.py
    python examples/finetune.py --model FOLDER --data examples.jsonl --lora 8 --bf16

Each line of the data is like {"prompt": "Paris is in", "completion": " France"}. The command
`zogx finetune` reads more formats, and chooses the rates itself.
"""

from __future__ import annotations

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import prompts
import runs
import torch
import transformers
from torch import Tensor
from tqdm import trange

import zogx
from zogx._cli.finetune import examples, progress, tables
from zogx._cli.finetune.divergence import DivergedError, DivergenceCheck
from zogx._cli.finetune.encoding import Choices, Encoder, collate
from zogx._cli.finetune.scoring import Scorer
from zogx._cli.runs import UsageError

FORMAT = 2  # a checkpoint of release 0.1 has no number, and its run goes on as it began


def parse() -> argparse.Namespace:
    parser = runs.parser(__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--data", type=Path, help="JSON Lines; by default, a built-in task")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters only")
    parser.add_argument("--memory", choices=["inference", "copy"], default="inference")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--samples", type=int, help="directions in a step; 1 by default")
    parser.add_argument("--lr", type=float, help="by default 6e-6, or 3e-4 with --lora")
    parser.add_argument("--sigma", type=float, help="by default 1e-3, or 1e-2 with --lora")
    parser.add_argument("--save-every", type=int, default=100)
    parser.set_defaults(out=Path("out/finetune"))
    return parser.parse_args()


def load_rows(path: Path | None, encoder: Encoder, is_old: bool) -> list[list[Tensor]]:
    """Those to train on, and those that are held out."""
    if path is None:
        parts = [[examples.Example(*pair) for pair in part] for part in prompts.built_in()]
    elif is_old:
        rows = tables.read(str(path)).rows
        parts = list(prompts.split([examples.Example(r["prompt"], r["completion"]) for r in rows]))
    else:
        found = examples.from_table(tables.read(str(path)), None, None, None)
        parts = list(examples.split(found, lambda example: example.key))
    return [[row for _, row in encoder.all(part, str(path))] for part in parts]


def check_resume(args: argparse.Namespace, saved: dict[str, Any], setup: dict[str, Any]) -> None:
    if saved.get("format", 1) > FORMAT:
        raise UsageError(f"a newer release wrote the checkpoint in {args.out}; upgrade zogx")
    if saved["setup"] != setup:
        raise UsageError(f"the run in {args.out} began with {saved['setup']}; resume it with that")
    began = saved["optimizer"]["param_groups"][0] | saved["optimizer"]["zogx"]["options"]
    if args.samples not in (None, began["num_samples"]):
        raise UsageError(f"the run in {args.out} has --samples {began['num_samples']}; keep that")
    for name in ("lr", "sigma"):
        if getattr(args, name):
            saved["optimizer"]["param_groups"][0][name] = getattr(args, name)


def main(args: argparse.Namespace) -> None:
    log = args.out / "steps.log"
    if log.exists() and not args.resume:
        raise UsageError(f"{args.out} holds a run already; pass --resume, or another --out")
    saved: dict[str, Any] = runs.load(args.out) if args.resume else {"format": FORMAT, "curve": []}
    setup = {name: getattr(args, name) for name in ("model", "bf16", "lora", "seed")}
    if args.resume:
        check_resume(args, saved, setup)
    is_old = saved.get("format", 1) == 1

    torch.manual_seed(args.seed)
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    longest = getattr(model.config, "max_position_embeddings", None) or 2048
    choices = None if args.data else Choices(tokenizer, {f" {k}": k for k in prompts.KINDS}, " ")
    encoder = Encoder(tokenizer, longest, None if is_old else choices, ends=not is_old)
    training, held_out = load_rows(args.data, encoder, is_old)
    if args.lora:
        import peft

        adapted = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora))
    scorer = Scorer(model.to(args.device).eval(), None if is_old else choices)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    optimizer = zogx.optim.SGD(
        trained.values(),
        args.lr or (3e-4 if args.lora else 6e-6),
        sigma=args.sigma or (1e-2 if args.lora else 1e-3),
        num_samples=args.samples or 1,
        distribution="rademacher",
        memory=args.memory,
        seed=args.seed,
        nonfinite="skip",
        log=log,
    )
    first, curve = scorer.evaluate(held_out, args.batch), saved["curve"]
    some = training[:32]
    check_divergence = DivergenceCheck(model, lambda: scorer.evaluate(some, args.batch)["loss"])
    print(f"held out, before: {progress.described(first)}")
    if args.resume:
        model.load_state_dict(saved.pop("weights"), strict=False)
        optimizer.load_state_dict(saved["optimizer"])

    def checkpoint() -> progress.Metrics:
        """A model that has diverged is not saved."""
        now = scorer.evaluate(held_out, args.batch) if curve else first
        check_divergence(first, now)
        weights = {name: param.detach() for name, param in trained.items()}
        state = {"weights": weights, "optimizer": optimizer.state_dict(), "curve": curve}
        runs.save(args.out, format=saved.get("format", 1), setup=setup, **state)
        return now

    def loss() -> Tensor:  # release 0.1 summed over each completion
        return scorer.tokens(batch)[0].sum() / len(rows) if is_old else scorer.loss(batch)

    last = checkpoint()
    for step in (bar := trange(len(curve), args.steps)):
        chooser = random.Random(f"{args.seed} {step}")  # a resumed run sees the same batches
        batch = collate(rows := chooser.sample(training, min(args.batch, len(training))))
        curve.append((step, optimizer.step(loss).item()))
        bar.set_postfix_str(f"loss {curve[-1][1]:.3f}", refresh=False)
        if len(curve) % args.save_every == 0 or len(curve) == args.steps:
            last = checkpoint()
    print(f"held out, after:  {progress.described(last)}")

    progress.save_model(args.out, adapted.merge_and_unload() if args.lora else model, tokenizer)
    print(f"model: {args.out / 'model'}")
    runs.plot(args.out, curve, xlabel="step", ylabel="training loss", title=args.model)


if __name__ == "__main__":
    try:
        main(parse())
    except UsageError as error:
        sys.exit(str(error))
    except DivergedError as error:
        sys.exit(f"the run diverged: {error}. --resume its last checkpoint with a lower --lr.")
