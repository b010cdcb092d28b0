"""TRL's GRPO, on all weights or with LoRA, in bf16 as `zogx finetune --bf16` is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zogx.population.batched import contiguous_input

# Chosen on held-out rows of `copy`: of 1e-5, 3e-5, 3e-4 and 1e-3. LoRA had only one rate.
# In bf16, the usual rates of 1e-5 and below are rounded away.
RATES = {"GRPO": 3e-4, "GRPO, LoRA": 1e-3}
TEMPERATURE = 0.7  # as in zogx
PROMPTS, SAMPLES, STEPS = 8, 8, 20


def train(
    who: str,
    model: Any,
    rows: list[Any],
    reward: Callable[..., Any],
    out: str,
    steps: int = STEPS,
    **options: Any,
) -> Any:
    """Returns the trained model. `options` go to the GRPOConfig, and the rest are TRL's own."""
    import datasets
    import peft
    import trl

    options = {"learning_rate": RATES[who], "use_cpu": True, "report_to": "none", **options}
    options["temperature"] = TEMPERATURE
    options |= {"per_device_train_batch_size": PROMPTS * SAMPLES, "num_generations": SAMPLES}
    config = trl.GRPOConfig(out, max_steps=steps, save_strategy="no", disable_tqdm=True, **options)
    # Without this, torch multiplies by LoRA's frozen head row by row, and takes over 10 GB.
    model.get_output_embeddings().register_forward_pre_hook(contiguous_input)
    adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=reward,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=adapters if "LoRA" in who else None,
    )
    trainer.train()
    return trainer.model.eval()
