"""FSDP2 on one rank, which is over NCCL on a GPU. It needs only torch."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zogx
from tests.helpers import assert_bits, snapshot
from tests.optim.test_shards import KINDS, TOKENS, Model, whole


@pytest.mark.parametrize("memory", ["copy", "inference"])
@pytest.mark.parametrize(("kind", "dtype"), [("sgd", "bfloat16"), ("adam, low rank 3", "float32")])
def test_the_weights_and_the_log_are_those_of_an_unsharded_model(
    device, one_rank, tmp_path, kind, dtype, memory
):
    plain, sharded, tokens = Model(dtype).to(device), Model(dtype), TOKENS.to(device)
    initial, mesh = snapshot(plain.parameters()), init_device_mesh(device.type, (1,))
    for module in (*sharded.blocks, sharded):
        fully_shard(module, mesh=mesh)
    more = {"process_group": one_rank, "parallel": "data", "memory": memory}
    for model, keywords in ((plain, {}), (sharded, {**more, "log": tmp_path / "log"})):
        optimizer = KINDS[kind](model.parameters(), sigma=0.1, seed=5, **keywords)
        for _ in range(3):
            optimizer.step(lambda model=model: model(tokens))
        optimizer.state_dict()
    assert not torch.equal(plain.table.weight, initial[0])
    assert_bits(whole(sharded), list(plain.parameters()))
    assert zogx.replay(initial, tmp_path / "log") == 3
    assert_bits(initial, list(plain.parameters()))
