"""Fine-tunes a Hugging Face causal language model, in the memory that inference takes.

    python examples/finetune.py
    python examples/finetune.py --model FOLDER --data examples.jsonl --lora 8 --bf16

Each line of the data is like {"prompt": "Paris is in", "completion": " France"}.
"""

from __future__ import annotations

import argparse
import inspect
import random
import shutil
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

IGNORED = -100
MAX_CHOICES = 8


class Scorer:
    """Turns pairs of texts into batches, and batches into the losses of their completions."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.accepts = inspect.signature(model.forward).parameters
        self.longest = getattr(model.config, "max_position_embeddings", None) or 2048

    def batch(self, pairs: list[prompts.Pair]) -> tuple[dict[str, Any], Tensor]:
        """Padded on the left, so that only the last few positions need logits."""
        rows, targets = [], []
        for prompt, completion in pairs:
            target = self.tokenizer.encode(completion, add_special_tokens=False)[: self.longest - 1]
            rows.append((self.tokenizer.encode(prompt) + target)[:-1][-self.longest :])
            targets.append(target)

        def padded(lists: list[list[int]], filler: int) -> Tensor:
            width = max(map(len, lists))
            filled = [[filler] * (width - len(values)) + values for values in lists]
            return torch.tensor(filled, device=self.model.device)

        mask, labels = padded([[1] * len(row) for row in rows], 0), padded(targets, IGNORED)
        optional = {
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
            "logits_to_keep": labels.shape[1],
            "use_cache": False,
        }
        inputs = {name: value for name, value in optional.items() if name in self.accepts}
        return {"input_ids": padded(rows, 0), "attention_mask": mask, **inputs}, labels

    def score(self, inputs: dict[str, Any], labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each pair, its completion's loss, and whether greedy decoding would give it."""
        logits = self.model(**inputs).logits[:, -labels.shape[1] :].float()
        losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
        return losses.sum(1), ((logits.argmax(2) == labels) | (labels == IGNORED)).all(1)

    @torch.no_grad()
    def report(self, pairs: list[prompts.Pair], choices: list[str], size: int) -> str:
        def scores(pairs: list[prompts.Pair]) -> list[Tensor]:
            parts = [
                self.score(*self.batch(pairs[i : i + size])) for i in range(0, len(pairs), size)
            ]
            return [torch.cat(columns).cpu() for columns in zip(*parts)]

        losses, exact = scores(pairs)
        text = f"loss {losses.mean():.3f}, exact match {exact.float().mean():.1%}"
        if not 1 < len(choices) <= MAX_CHOICES:
            return text
        each, _ = scores([(prompt, choice) for prompt, _ in pairs for choice in choices])
        picks = each.view(len(pairs), -1).argmin(1).tolist()
        right = sum(choices[pick] == completion for pick, (_, completion) in zip(picks, pairs))
        return f"{text}, accuracy among {len(choices)} choices {right / len(pairs):.1%}"


def parse() -> argparse.Namespace:
    parser = runs.parser(__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--data", type=Path, help="JSON Lines; by default, a built-in task")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters only")
    parser.add_argument("--memory", choices=["inference", "copy"], default="inference")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--samples", type=int, default=1, help="directions in a step")
    parser.add_argument("--lr", type=float, help="by default 6e-6, or 3e-4 with --lora")
    parser.add_argument("--sigma", type=float, help="by default 1e-3, or 1e-2 with --lora")
    parser.add_argument("--save-every", type=int, default=100)
    parser.set_defaults(out=Path("out/finetune"))
    return parser.parse_args()


def main() -> None:
    args = parse()
    log = args.out / "steps.log"
    if log.exists() and not args.resume:
        sys.exit(f"{args.out} holds a run already; pass --resume, or another --out")
    try:
        training, held_out = (
            prompts.split(prompts.read(args.data)) if args.data else prompts.built_in()
        )
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    saved = runs.load(args.out) if args.resume else None
    setup = {name: getattr(args, name) for name in ("model", "bf16", "lora", "seed")}
    if saved and saved["setup"] != setup:
        sys.exit(f"the run in {args.out} began with {saved['setup']}; resume it with the same")

    torch.manual_seed(args.seed)
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    scorer = Scorer(model, tokenizer)
    if args.lora:
        import peft

        adapted = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora))
    model.to(args.device).eval()
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    optimizer = zogx.optim.SGD(
        trained.values(),
        args.lr or (3e-4 if args.lora else 6e-6),
        sigma=args.sigma or (1e-2 if args.lora else 1e-3),
        num_samples=args.samples,
        distribution="rademacher",
        memory=args.memory,
        seed=args.seed,
        log=log,
    )
    choices = sorted({completion for _, completion in training + held_out})
    before = saved["before"] if saved else scorer.report(held_out, choices, args.batch)
    curve = saved["curve"] if saved else []
    if saved:
        model.load_state_dict(saved.pop("weights"), strict=False)
        optimizer.load_state_dict(saved["optimizer"])
    print(f"held out, before: {before}")

    def checkpoint() -> None:
        weights = {name: param.detach() for name, param in trained.items()}
        state = {"weights": weights, "optimizer": optimizer.state_dict(), "curve": curve}
        runs.save(args.out, setup=setup, before=before, **state)

    if not saved:
        checkpoint()
    for step in (progress := trange(len(curve), args.steps)):
        chooser = random.Random(
            f"{args.seed} {step}"
        )  # so that a resumed run sees the same batches
        batch = scorer.batch(chooser.sample(training, min(args.batch, len(training))))
        loss = optimizer.step(lambda batch=batch: scorer.score(*batch)[0].mean()).item()  # type: ignore[misc]
        curve.append((step, loss))
        progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        if len(curve) % args.save_every == 0 or len(curve) == args.steps:
            checkpoint()
    print(f"held out, after:  {scorer.report(held_out, choices, args.batch)}")

    (adapted.merge_and_unload() if args.lora else model).save_pretrained(args.out / "partial")
    tokenizer.save_pretrained(args.out / "partial")
    shutil.rmtree(args.out / "model", ignore_errors=True)
    (args.out / "partial").rename(args.out / "model")
    print(f"model: {args.out / 'model'}")
    runs.plot(args.out, curve, xlabel="step", ylabel="training loss", title=args.model)


if __name__ == "__main__":
    main()
