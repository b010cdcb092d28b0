"""Against the real transformers, PEFT and accelerate. Run as a program, it is one rank of two."""

import copy
import os
import re
import sys

import pytest
import torch

import zogx
from tests import tiny
from tests.helpers import assert_bits, python, snapshot, torchrun
from tests.tiny import transformers

pytest.importorskip("accelerate")
from zogx.integrations.transformers import RewardTrainer, Trainer
from zogx.language import generation
from zogx.language.finetune import OnOneDevice

TOKENS = torch.randint(3, 259, (32, 10), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(torch.arange(10) <= torch.arange(32)[:, None] % 7, -100)
ROWS = [{"input_ids": tokens, "labels": labels} for tokens, labels in zip(TOKENS, LABELS)]
CALIBRATED = {"num_samples": 1}  # any setting of the noise chooses it


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def arguments(folder, batch=8, device="cpu", **more):
    on_cpu = torch.device(device).type == "cpu"
    kind = transformers.TrainingArguments if on_cpu else OnOneDevice
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": on_cpu}
    usual = {"max_steps": 4, "learning_rate": 1e-3, "per_device_train_batch_size": batch}
    return kind(str(folder), **quiet | usual | more)


def trained(model, args, zogx_args=None, kind=InOrder, resume=None, **more):
    trainer = kind(model, args, train_dataset=ROWS, zogx_args=zogx_args, **more)
    trainer.train(resume)
    assert all(param.grad is None for param in model.parameters())
    return [param.detach() for param in model.parameters() if param.requires_grad]


def with_lora(model, targets=None):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=targets, lora_dropout=0.5, task_type="CAUSAL_LM")
    )


def assert_same_move(found, expected, start, tolerance=1e-2):
    """Up to the rounding of losses in fp32, whose differences are a thousandth of their size."""
    found, expected, start = map(zogx.flatten, (found, expected, start))
    assert (found - expected).norm() < tolerance * (expected - start).norm()


@pytest.mark.parametrize("memory", ["inference", "copy"])
def test_the_weights_are_a_plain_loops(device, tmp_path, memory):
    keywords = {"sigma": 1e-2, "num_samples": 2, "momentum": 0.5, "memory": memory}
    found = trained(tiny.model("gpt2"), arguments(tmp_path, device=device), keywords)
    assert {param.device.type for param in found} == {device.type}
    model = tiny.model("gpt2").to(device).eval()
    optimizer = zogx.optim.SGD(model.parameters(), 1e-3, seed=42, **keywords)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (4 - step) / 4)
    for x, y in zip(TOKENS.to(device).split(8), LABELS.to(device).split(8)):
        items = (y[:, 1:] != -100).sum()
        optimizer.step(lambda x=x, y=y, n=items: model(x, labels=y, num_items_in_batch=n).loss)
        schedule.step()
    assert_bits(found, list(model.parameters()))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    "keywords", [{"sigma": 1e-2}, CALIBRATED, {}], ids=["given", "calibrated", "guided"]
)
def test_four_micro_batches_are_one_batch(tmp_path, keywords, smoothing):
    whole, parts = (
        trained(
            tiny.model(),
            arguments(
                tmp_path, 8 // n, gradient_accumulation_steps=n, label_smoothing_factor=smoothing
            ),
            keywords,
        )
        for n in (1, 4)
    )
    assert_same_move(parts, whole, list(tiny.model().parameters()))


def test_a_model_that_gives_plain_means_accumulates_and_its_statistics_stay(tmp_path):
    class Plain(torch.nn.Sequential):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids / 100).square().mean()}

    model = Plain(torch.nn.Linear(10, 4), torch.nn.BatchNorm1d(4))
    models = [copy.deepcopy(model) for _ in range(2)]
    whole, parts = (
        trained(own, arguments(tmp_path, 8 // n, gradient_accumulation_steps=n), {"sigma": 0.1})
        for own, n in zip(models, (1, 4))
    )
    assert_same_move(parts, whole, list(model.parameters()))
    assert models[1][1].num_batches_tracked == 0 and models[1].training


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("keywords", [{"sigma": 1e-2, "momentum": 0.5}, CALIBRATED, {}])
def test_a_resume_is_exact_and_does_not_calibrate_again(device, tmp_path, capsys, keywords, lora):
    options = {"max_steps": 7, "save_strategy": "steps", "save_steps": 3, "weight_decay": 0.1}
    results = []
    for resume in (None, str(tmp_path / "checkpoint-3")):
        model = with_lora(tiny.model(), "all-linear") if lora else tiny.model()
        args = arguments(tmp_path, device=device, **options)
        results.append(trained(model, args, keywords, Trainer, resume))
        said = capsys.readouterr().out
        assert ("zogx chose these rates" in said) == (keywords == CALIBRATED and not resume)
        assert ("the guided method" in said) == (not keywords)
    assert_bits(*results)


def test_experts_are_loaded_from_the_best_checkpoint(tmp_path):
    args = arguments(
        tmp_path,
        max_steps=4,
        save_strategy="steps",
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        load_best_model_at_end=True,
    )
    trainer = Trainer(
        tiny.model("mixtral"),
        args,
        train_dataset=ROWS,
        eval_dataset=ROWS,
        zogx_args={"sigma": 0.01},
    )
    trainer.train()
    trainer.state.best_model_checkpoint = first = str(tmp_path / "checkpoint-2")
    trainer._load_best_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained(first)
    assert_bits(list(trainer.model.parameters()), list(saved.parameters()))


def test_guided_steps_are_a_plain_loops(device, tmp_path):
    args, keywords = arguments(tmp_path, device=device), {"lr": 0.03}
    found = trained(tiny.model("gpt2"), args, keywords, method="guided")
    model = tiny.model("gpt2").to(device).eval()
    optimizer = zogx.optim.Guided(model, 0.03)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (4 - step) / 4)
    for x, y in zip(TOKENS.to(device).split(8), LABELS.to(device).split(8)):
        optimizer.step(lambda x=x, y=y: model(x, labels=y).loss)
        schedule.step()
    assert_same_move(
        found, list(model.parameters()), list(tiny.model("gpt2").to(device).parameters())
    )


def albert():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    return transformers.AlbertForMaskedLM(transformers.AlbertConfig(vocab_size=259, **sizes))


@pytest.mark.parametrize(
    ("make", "why"),
    [(lambda: with_lora(tiny.model()), "are all frozen"), (albert, "does not run once")],
)
def test_a_model_that_does_not_suit_falls_back_and_says_why(tmp_path, capsys, make, why):
    trainer = Trainer(make(), arguments(tmp_path, max_steps=1), train_dataset=ROWS)
    trainer.train()
    assert re.search(f"noise in the weights, since .*{why}", capsys.readouterr().out)
    assert trainer.optimizer.state_dict()["zogx"]["optimizer"] == "SGD"
    with pytest.raises(ValueError, match=why):
        trained(make(), arguments(tmp_path), method="guided")


def test_a_run_that_began_with_noise_keeps_it(tmp_path, capsys):
    args = arguments(tmp_path, save_strategy="steps", save_steps=2)
    whole = trained(tiny.model(), args, method="noise")
    assert_bits(trained(tiny.model(), args, resume=str(tmp_path / "checkpoint-2")), whole)
    assert "since this run began with noise" in capsys.readouterr().out


def test_with_no_settings_it_learns_evaluates_and_calls_back(device, tmp_path):
    class Rates(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            rates.append(optimizer.param_groups[-1]["lr"])

    rates, rows = [], [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8
    options = {"max_steps": 60, "eval_strategy": "steps", "eval_steps": 60, "logging_steps": 60}
    args = arguments(tmp_path, device=device, **options)
    trainer = Trainer(tiny.model(), args, train_dataset=rows, eval_dataset=rows, callbacks=[Rates])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    logs = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    assert logs["eval_loss"] < logs["loss"] < before and "grad_norm" not in logs
    assert rates[29] == pytest.approx(rates[0] * 30 / 59) and rates[-1] == 0


@pytest.mark.parametrize("keywords", [{"sigma": 0.1}, {}])
def test_a_batch_with_no_label_changes_nothing(tmp_path, keywords):
    rows, model = [{"input_ids": [5, 6], "labels": [-100, -100]}], tiny.model()
    Trainer(model, arguments(tmp_path), train_dataset=rows, zogx_args=keywords).train()
    assert_bits(list(model.parameters()), list(tiny.model().parameters()))


def test_an_optimizer_of_ones_own(tmp_path):
    model = tiny.model()
    before, optimizer = (
        snapshot(model.parameters()),
        zogx.optim.Adam(model.parameters(), 0.01, sigma=0.01),
    )
    after = trained(model, arguments(tmp_path, max_steps=1), optimizers=(optimizer, None))
    assert (after[0] - before[0]).abs().median() == pytest.approx(0.01, rel=1e-3)


def by_torchao(folder):
    from torchao.quantization import Int8WeightOnlyConfig

    return {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig())}


def by_bitsandbytes(folder):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return {"quantization_config": config, "device_map": "cpu"}


def by_offloading(folder):
    places = {"model.layers.0": "disk", "model.layers.1": "cpu", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    return {"device_map": places, "offload_folder": folder / "offloaded"}


@pytest.mark.parametrize("method", ["guided", "noise"])
@pytest.mark.parametrize("how", [by_torchao, by_bitsandbytes, by_offloading])
def test_lora_trains_on_a_base_that_is_not_plain(tmp_path, how, method):
    base, rows = tiny.folder(tmp_path / "base"), [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8
    losses = []
    for resume in (None, str(tmp_path / "checkpoint-30")):
        model = transformers.AutoModelForCausalLM.from_pretrained(base, **how(tmp_path))
        args = arguments(tmp_path, max_steps=40, save_strategy="steps", save_steps=30)
        model = with_lora(model, "all-linear" if method == "guided" else None)
        trainer = Trainer(model, args, train_dataset=rows, method=method)
        before = trainer.evaluate(rows)["eval_loss"]
        trainer.train(resume)
        losses.append(trainer.evaluate(rows)["eval_loss"])
        assert all(param.grad is None for param in model.parameters())
    assert losses[0] == losses[1] < before - 0.2


@pytest.mark.parametrize(
    ("settings", "keywords", "message"),
    [
        ({"deepspeed": "ds.json"}, {}, "deepspeed='ds.json' does not work"),
        ({"fp16": True}, {}, "fp16=True .* use bf16"),
        ({"neftune_noise_alpha": 5}, {}, "neftune_noise_alpha=5"),
        ({"optim": "adafactor"}, {}, "optim='adafactor' would have no effect"),
        ({}, {"zogx_args": {"lr": 1e-3}}, "lr comes from the TrainingArguments"),
        ({}, {"zogx_args": {"shaping": "rank"}}, "shaping='rank'; give a sigma"),
        ({}, {"method": "fast"}, "method is 'fast'"),
        ({}, {"zogx_args": {"sigmma": 1}}, "sigmma"),
        ({}, {"zogx_args": {"method": "central"}}, "method is 'central'"),
        ({}, {"optimizers": (torch.optim.SGD([torch.ones(1)]), None)}, "one of zogx.optim"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_training(tmp_path, settings, keywords, message):
    vars(args := arguments(tmp_path)).update(settings)
    with pytest.raises((ValueError, TypeError), match=message):
        Trainer(tiny.model(), args, train_dataset=ROWS, **keywords)


@pytest.mark.parametrize(
    ("name", "extra"), [("transformers", "finetune"), ("lightning", "lightning")]
)
def test_a_missing_library_names_its_extra(name, extra):
    code = f"import sys; sys.modules['{name}'] = None; import zogx.integrations.{name}"
    assert f"pip install 'zogx[{extra}]'" in python("-c", code, check=False).stderr


PROMPTS = [{"prompt": text, "wanted": "e"} for text in ("a", "the cat", "so", "it was")]


def high_bytes(prompts, completions, wanted):
    assert len(prompts) == len(completions) == len(wanted)
    return [sum(map(ord, text)) % 7 for text in completions]


def rewarded(folder, model, rewards=high_bytes, rows=PROMPTS, steps=2, device="cpu", **more):
    more = {"processing_class": tiny.tokenizer(chat=True), "max_new_tokens": 3} | more
    args = arguments(folder, len(rows), device, max_steps=steps, lr_scheduler_type="constant")
    return RewardTrainer(model, args, reward_funcs=rewards, train_dataset=rows, **more)


def test_rewards_give_the_weights_of_one_member_and_one_prompt_at_a_time(
    device, tmp_path, monkeypatch
):
    monkeypatch.setitem(generation.SEQUENCES_AT_ONCE, device.type, 12)
    keywords, tokenizer = {"sigma": 0.02, "num_samples": 4}, tiny.tokenizer()
    found, model = (tiny.model(dtype=torch.float64).to(device).eval() for _ in range(2))
    rewarded(
        tmp_path,
        found,
        [high_bytes, lambda prompts, **_: [None] * len(prompts)],
        device=device,
        zogx_args=keywords,
    ).train()
    options = {"seed": 42, "low_rank": 1, "shaping": "std", "maximize": True}
    optimizer = zogx.optim.SGD(model.parameters(), 1e-3, **keywords, **options)

    def reward():
        texts = []
        for row in PROMPTS:
            ids = torch.tensor([tokenizer.encode(row["prompt"])], device=device)
            answer = model.generate(ids, max_new_tokens=3)[0, ids.shape[1] :]
            texts.append(tokenizer.decode(answer, skip_special_tokens=True))
        return sum(high_bytes(texts, texts, texts)) / 4

    for _ in range(2):
        optimizer.step(reward)
    start = list(tiny.model(dtype=torch.float64).to(device).parameters())
    assert_same_move(list(found.parameters()), list(model.parameters()), start, 1e-9)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_with_no_settings_the_reward_rises(device, tmp_path, kind):
    def letters(completions, **_):
        return [
            sum(c.isascii() and c.isprintable() for c in turns[0]["content"])
            for turns in completions
        ]

    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in PROMPTS]
    trainer = rewarded(tmp_path, tiny.model(kind), letters, rows, 40, device)
    before = trainer.evaluate(rows)["eval_reward"]
    trainer.train()
    assert trainer.evaluate(rows)["eval_reward"] >= before + 0.75


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": "a/model"}, "pass a function"),
        ({"rewards": lambda **_: [1.0]}, r"returned \[1.0\] for 32 completions"),
        ({"rows": [{"question": "a"}]}, r"columns \['question'\] has no 'prompt'"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
    ],
)
def test_bad_rewards_and_prompts_are_named(tmp_path, change, message):
    before = snapshot((model := tiny.model()).parameters())
    with pytest.raises((ValueError, TypeError), match=message):
        rewarded(tmp_path, model, **change).train()
    assert_bits(list(model.parameters()), before)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_completions_end_alike_before_and_after_training(tmp_path):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    first = model.generate(torch.tensor([tokenizer.encode("a")]), max_new_tokens=1)[0, -1].item()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(first)
    options = {"processing_class": tokenizer, "zogx_args": {"sigma": 1e-6}}
    trainer = rewarded(tmp_path, model, rows=PROMPTS[:1], steps=1, **options)
    before = trainer.evaluate(PROMPTS[:1])["eval_reward"]
    trainer.train()
    assert trainer.evaluate(PROMPTS[:1])["eval_reward"] == before


@pytest.mark.slow
def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path):
    torchrun(2, "-m", __name__, tmp_path)
    for method in ("guided", "noise"):
        first, second = (torch.load(tmp_path / f"{method}-{rank}.pt") for rank in range(2))
        assert_bits(first, second)
        alone = trained(tiny.model(), arguments(tmp_path), method=method)
        assert_same_move(first, alone, list(tiny.model().parameters()))


def sharded_run(folder, lora, ranks=1, resume=None):
    """With `ranks` = 1 it is not sharded."""
    options = {"ddp_backend": "gloo", "fsdp": True} if ranks > 1 else {}
    options |= {"save_strategy": "steps", "save_steps": 2, "weight_decay": 0.1}
    model, name = tiny.model("llama" if lora else "gpt2"), f"lora-{lora}"
    keywords = {"sigma": 0.01, "momentum": 0.5} if lora else {}
    args = arguments(f"{folder}/{name}", 6 // ranks, **options)
    keywords = {"zogx_args": keywords, "method": "auto" if ranks > 1 else "noise"}
    trainer = InOrder(with_lora(model) if lora else model, args, None, ROWS, **keywords)
    trainer.train(resume)
    trainer.save_model(f"{folder}/{name}-{ranks}")
    assert trainer.evaluate(ROWS[:7])["eval_loss"] > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_fsdp_saves_what_from_pretrained_loads_and_resumes_on_other_ranks(tmp_path):
    import peft

    def forget_the_last_step():
        for state in tmp_path.glob("lora-*/checkpoint-4/trainer_state.json"):
            state.unlink()  # as if it was killed while it wrote

    def saved(folder, lora):
        if lora:
            return list(peft.PeftModel.from_pretrained(tiny.model(), folder).parameters())
        return list(transformers.AutoModelForCausalLM.from_pretrained(folder).parameters())

    for ranks in (2, 3):
        torchrun(ranks, "-m", __name__, tmp_path, "fsdp")
        forget_the_last_step()
    for lora in (False, True):
        sharded_run(tmp_path, lora, resume=True)
        sharded_run(tmp_path / "alone", lora)
        start = list((with_lora(tiny.model()) if lora else tiny.model("gpt2")).parameters())
        expected = saved(tmp_path / f"alone/lora-{lora}-1", lora)
        for ranks in (1, 2, 3):
            assert_same_move(saved(tmp_path / f"lora-{lora}-{ranks}", lora), expected, start)


if __name__ == "__main__" and sys.argv[2:]:
    size = int(os.environ["WORLD_SIZE"])
    for lora in (False, True):
        sharded_run(sys.argv[1], lora, size, resume=size == 3)
    torch.distributed.destroy_process_group()
elif __name__ == "__main__":
    for method in ("guided", "noise"):
        args, model = arguments(sys.argv[1], 4, ddp_backend="gloo"), tiny.model()
        model.lm_head.weight.detach().add_(args.process_index)  # rank 0's weights count
        found = trained(model, args, method=method)
        torch.save(found, f"{sys.argv[1]}/{method}-{args.process_index}.pt")
    torch.distributed.barrier()  # a thread of gloo's that is still busy at exit aborts the process
    torch.distributed.destroy_process_group()
