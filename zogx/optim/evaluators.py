"""Chooses how an optimizer's members get into its model. FSDP2's shards attach here."""

from __future__ import annotations

from torch import Tensor

from zogx._utils import checks, shards
from zogx.optim.distributed import OneRank, Ranks
from zogx.population.evaluator import CopyingEvaluator, Evaluator
from zogx.population.inference import OnReadEvaluator
from zogx.population.sharded import InGathersEvaluator, InShardsEvaluator, ShardedModules

_PLAIN = {"copy": CopyingEvaluator, "inference": OnReadEvaluator}
_SHARDED = {"copy": InShardsEvaluator, "inference": InGathersEvaluator}


def evaluator_for(memory: str, params: list[Tensor], ranks: OneRank) -> Evaluator:
    checks.choice("memory", memory, _PLAIN)
    if not shards.any_in(params):
        ShardedModules(params)  # which refuses FSDP2's gathered copies
        return _PLAIN[memory]()
    if not isinstance(ranks, Ranks):
        raise ValueError(
            "the parameters are DTensors, whose processes have to share their losses; pass"
            " process_group=torch.distributed.group.WORLD and parallel='data'"
        )
    return _SHARDED[memory](ranks.barrier)
