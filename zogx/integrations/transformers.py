"""transformers' `Trainer` with no backward pass. It needs the `finetune` extra."""

try:
    import accelerate as _accelerate  # noqa: F401
    import transformers as _transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"this needs transformers and accelerate ({error}): pip install 'zogx[finetune]'"
    ) from None

from zogx.language.reward_trainer import RewardTrainer
from zogx.language.trainer import Trainer

__all__ = ["RewardTrainer", "Trainer"]
