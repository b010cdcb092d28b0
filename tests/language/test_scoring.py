"""RewardTrainer's default recipe, its options and its log. As a program, it is one rank of two."""

import math
import sys

import pytest
import torch

from tests import tiny
from tests.helpers import assert_bits, snapshot, torchrun
from tests.language.common import turns
from tests.tiny import transformers

pytest.importorskip("accelerate")
from zogx.integrations.transformers import RewardTrainer
from zogx.language import scoring
from zogx.language.finetune import OnOneDevice
from zogx.language.losses import _LOGITS_AT_ONCE
from zogx.language.scoring import Lesson

ROWS = [{"prompt": text} for text in ("a", "the cat", "so", "it was")]


def varied(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def arguments(folder, kind=OnOneDevice, device="cpu", **more):
    options = {"max_steps": 2, "per_device_train_batch_size": 4, "lr_scheduler_type": "constant"}
    options |= {"use_cpu": str(device) == "cpu", "report_to": "none", "save_strategy": "no"}
    return kind(str(folder), disable_tqdm=True, **options | more)


def trainer_of(model, args, rewards=varied, rows=ROWS, chat=True, **more):
    more = {"processing_class": tiny.tokenizer(chat), "max_new_tokens": 3} | more
    return RewardTrainer(model, args, reward_funcs=rewards, train_dataset=rows, **more)


def flat(model):
    return torch.cat([param.detach().flatten().double().cpu() for param in model.parameters()])


def test_a_token_is_credited_with_the_change_in_the_mean_reward_of_those_that_share_it():
    completions = [[1, 2, 3, 9], [1, 2, 4], [1, 5, 6, 7], [1, 2, 4]]
    found = scoring.advantages(completions, [6, 0, 2, 0])
    assert found == [[0, 0, 4, 4], [0, 0, -2], [0, 0, 0, 0], [0, 0, -2]]
    assert scoring.advantages([[1, 2], [3, 2]], [1, 0]) == [[0.5, 0.5], [-0.5, -0.5]]


def test_only_samples_that_beat_the_mean_teach_and_only_up_to_their_last_fork():
    completions = [[1, 2, 3], [1, 2, 3], [1, 4, 3], [1, 4, 3], [5]]
    found = scoring.lessons_of([7], completions, [1, 1, 0, 0, math.nan])
    assert found == [Lesson([7], [1, 2], [0, 0.5])] * 2
    assert found[0].row().tolist() == [[7, 1], [-1, 2]]
    for rewards in ([0.1] * 5, [math.nan] * 5):
        assert not scoring.lessons_of([7], completions, rewards)
    assert scoring.shared_out([["a", "b"], [], ["c"]], 5) == list("acbca")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_pairs_difference_is_the_policy_gradient_along_its_direction(
    device, tmp_path, monkeypatch, kind
):
    """The reference takes each lesson's gradient by backpropagation, and builds each member."""

    class Checked(RewardTrainer):
        def _scored(self, population, batch):
            found = super()._scored(population, batch)
            members = population.stack()
            for pair, (prompt, tokens, weights) in enumerate(taught):
                with torch.enable_grad():
                    logits = model(torch.tensor([prompt + tokens], device=device)).logits[0]
                    chances = logits[len(prompt) - 1 :].log_softmax(1)
                    total = sum(w * at[t] for w, at, t in zip(weights, chances, tokens))
                    gradients = torch.autograd.grad(total, population.params)
                moves = (x[2 * pair] - x[2 * pair + 1] for x in members)
                expected.append(sum((g * move).sum().item() for g, move in zip(gradients, moves)))
            differences.extend((found[::2] - found[1::2]).tolist())
            return found

    def shared_out(*args, plain=scoring.shared_out):
        taught[:] = plain(*args)
        return taught

    taught, expected, differences = [], [], []
    monkeypatch.setattr(scoring, "shared_out", shared_out)
    monkeypatch.setattr(scoring, "_NOISE", 2e-3)
    model, args = tiny.model(kind, torch.float64).eval(), arguments(tmp_path, device=device)
    options = {"processing_class": tiny.tokenizer(), "zogx_args": {"num_samples": 6}}
    Checked(
        model, args, reward_funcs=varied, train_dataset=ROWS, max_new_tokens=3, **options
    ).train()
    assert len(expected) == 12
    assert differences == pytest.approx(expected, abs=0.01 * max(map(abs, expected)))


@pytest.mark.parametrize("lora", [False, True])
def test_only_the_middle_blocks_matrices_move(tmp_path, lora):
    model = tiny.model(layers=5)
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    trainer_of(model, arguments(tmp_path)).train()
    moved = {name for name, param in model.named_parameters() if not param.equal(before[name])}
    word = "lora_B" if lora else "_proj"
    assert moved == {n for n in before if word in n and (".2." in n or ".3." in n)}


def test_a_model_with_no_matrix_to_train_asks_for_a_sigma(tmp_path):
    model = tiny.model().requires_grad_(False)
    model.lm_head.requires_grad_()
    with pytest.raises(ValueError, match=r"no block .* give a sigma"):
        trainer_of(model, arguments(tmp_path)).train()


@pytest.mark.parametrize("sigma", [{}, {"sigma": 0.01}])
def test_a_deep_model_in_bf16_runs_its_members_side_by_side(device, tmp_path, capsys, sigma):
    model, args = tiny.model(dtype=torch.bfloat16, layers=32), arguments(tmp_path, device=device)
    before = flat(model)
    trainer_of(model, args, zogx_args={"num_samples": 4, **sigma}).train()
    assert "one member at a time" not in capsys.readouterr().out and not flat(model).equal(before)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_scoring_takes_few_logits_at_a_time_also_after_a_resume(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(_LOGITS_AT_ONCE, "cpu", 32 * 259)
    args = arguments(tmp_path, bf16=True, save_strategy="steps", save_steps=1)
    trainer_of(tiny.model(kind), args, max_new_tokens=8).train()
    model, sizes = tiny.model(kind), []
    model.lm_head.register_forward_hook(lambda *call: sizes.append(call[2].numel() // 259))
    trainer_of(model, args, max_new_tokens=8).train(str(tmp_path / "checkpoint-1"))
    assert max(sizes) == 32


def test_one_member_at_a_time_takes_the_same_steps(tmp_path, monkeypatch):
    def trained():
        model = tiny.model(dtype=torch.float64)
        trainer_of(model, arguments(tmp_path), zogx_args={"num_samples": 4}).train()
        return flat(model)

    expected = trained()
    monkeypatch.setattr(RewardTrainer, "_suits_members", lambda *_: False)
    torch.testing.assert_close(trained(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("anchor", [0, 0.2])
def test_a_resumed_run_ends_as_a_whole_one(tmp_path, anchor):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    args = arguments(tmp_path, gradient_accumulation_steps=2, **options)
    whole, resumed = tiny.model(), tiny.model()
    more = {"rows": ROWS * 8, "anchor": anchor, "zogx_args": {"num_samples": 4}}
    trainer_of(whole, args, **more).train()
    trainer_of(resumed, args, **more).train(str(tmp_path / "checkpoint-2"))
    assert_bits(list(resumed.parameters()), list(whole.parameters()))
    with pytest.raises(ValueError, match="began with no sigma"):
        trainer_of(resumed, args, zogx_args={"sigma": 1}).train(str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("settings", [{}, {"sigma": 0.05}])
def test_a_resumed_run_is_anchored_to_the_model_that_it_began_with_or_refused(tmp_path, settings):
    args = arguments(tmp_path, max_steps=4, save_strategy="steps", save_steps=2)
    more = {"rows": ROWS * 8, "anchor": 0.2, "zogx_args": {"num_samples": 4, **settings}}
    trainer_of(trained := tiny.model(), args, **more).train()
    before, checkpoint = flat(trained), str(tmp_path / "checkpoint-2")
    with pytest.raises(ValueError, match="pass the model that it began with"):
        trainer_of(trained, args, **more).train(checkpoint)
    with pytest.raises(ValueError, match="an anchor only if it had one"):
        trainer_of(tiny.model(), args, **more | {"anchor": 0}).train(checkpoint)
    assert torch.equal(flat(trained), before)
    trainer_of(resumed := tiny.model(), args, **more).train(checkpoint)
    assert torch.equal(flat(resumed), before)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_anchor_takes_its_share_of_the_way_back_even_below_the_rounding(
    device, tmp_path, dtype
):
    class Displaces(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            for param in model.parameters():
                param.detach().mul_(1.05)
            displaced.append(flat(model) - start)

    model, displaced = tiny.model(dtype=dtype), []
    start, args = flat(model), arguments(tmp_path, device=device, max_steps=10)
    options = {"zogx_args": {"sigma": 0.01, "num_samples": 1}, "callbacks": [Displaces()]}
    trainer_of(model, args, lambda prompts: [0] * len(prompts), anchor=0.01, **options).train()
    (first,), last = displaced, flat(model) - start
    # Each step rounds each weight by at most half of eps times its size, in the root mean square.
    error = math.sqrt(10) * torch.finfo(dtype).eps / 2 * (start * first).norm() / (first @ first)
    assert (last @ first) / (first @ first) == pytest.approx(0.99**10, abs=4 * error.item() + 1e-12)


def test_the_log_has_each_function_the_ties_and_the_lengths(tmp_path):
    def constant(prompts):
        return [2] * len(prompts)

    def only_for_a(prompts, completion_ids):
        return [ids[0] * (prompt == "a") for prompt, ids in zip(prompts, completion_ids)]

    model = tiny.model()
    model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(1), -99))
    args = arguments(tmp_path, logging_steps=2, eval_strategy="steps", eval_steps=1)
    options = {"reward_weights": [10, 0.5], "eval_dataset": ROWS[1:]}
    trainer = trainer_of(model, args, [constant, only_for_a], **options)
    trainer.train()
    (log,) = (entry for entry in trainer.state.log_history if "reward" in entry)
    assert log["reward"] == pytest.approx(20 + 0.5 * log["rewards/only_for_a/mean"])
    assert (log["rewards/constant/mean"], log["tied"]) == (2, 0.75)
    assert (log["completions/mean_length"], log["completions/clipped_ratio"]) == (3, 1)
    found = trainer.evaluate()
    assert (found["eval_reward"], found["eval_rewards/only_for_a/mean"]) == (20, 0)


TOOLS = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{{ mood }}" + tiny.CHAT


def prompt_of(tmp_path, row, **more):
    trainer = trainer_of(tiny.model(), arguments(tmp_path), **more)
    (tokens,) = trainer.data_collator([row])["batch"].prompts
    return trainer.processing_class.decode(tokens)


def test_a_prompt_has_its_tools_and_keywords_and_the_assistants_opening(tmp_path):
    row = {"prompt": turns("q", "<think>"), "tools": [{"name": "add"}]}
    found = prompt_of(tmp_path, row, chat=TOOLS, chat_template_kwargs={"mood": "calm"})
    assert found == "[add]calm<s>user\nq</s>\n<s>assistant\n<think>"
    with pytest.raises(ValueError, match="tools, which the chat template leaves out"):
        prompt_of(tmp_path, row)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_fields_of_a_grpo_config_are_honoured_or_refused_by_name(tmp_path):
    trl, seen = pytest.importorskip("trl"), []

    def one(completion_ids):
        seen.append(completion_ids)
        return [1] * len(completion_ids)

    options = {"max_completion_length": 2, "reward_weights": [1, 0], "num_generations": 4}
    args = arguments(tmp_path, trl.GRPOConfig, top_k=1, bf16=False, max_steps=1, **options)
    trainer = trainer_of(tiny.model(), args, [one, varied], max_new_tokens=None)
    assert trainer.train().training_loss == -1
    assert [len(ids) for ids in seen[0]] == [2] * 16 and len(set(map(tuple, seen[0]))) == 4
    with pytest.raises(ValueError, match="num_generations=4, top_k=1, with no meaning"):
        trainer_of(tiny.model(), args, [one, varied], zogx_args={"sigma": 1})
    for name, value in {"beta": 0.04, "steps_per_generation": 4, "loss_type": "grpo"}.items():
        changed = arguments(tmp_path, trl.GRPOConfig, num_generations=4, **{name: value})
        with pytest.raises(ValueError, match=f"{name}={value!r}"):
            trainer_of(tiny.model(), changed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward_weights": [1, 2]}, r"reward_weights is \[1, 2\]"),
        ({"reward_weights": [math.nan]}, r"reward_weights is \[nan\]"),
        ({"anchor": 1}, "anchor is 1"),
        ({"stop_strings": [""]}, r"stop strings are \[''\]"),
        ({"zogx_args": {"method": "forward"}}, "method='forward'"),
    ],
)
def test_bad_options_are_named(tmp_path, change, message):
    before = snapshot((model := tiny.model()).parameters())
    with pytest.raises(ValueError, match=message):
        trainer_of(model, arguments(tmp_path), **change).train()
    assert_bits(list(model.parameters()), before)


@pytest.mark.slow
def test_ranks_share_out_the_members_and_agree(tmp_path):
    torchrun(2, "-m", __name__, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first["weights"].equal(second["weights"])
    assert not first["weights"].equal(flat(tiny.model()))
    assert first["scored"] == second["scored"] == 2 * 5  # half of 10 members, in each of two steps


if __name__ == "__main__":

    def counted(scorer, lessons, plain=scoring.scores):
        scored.extend(lessons)
        return plain(scorer, lessons)

    scored, scoring.scores, model = [], counted, tiny.model()
    args = arguments(
        sys.argv[1], ddp_backend="gloo", per_device_train_batch_size=2, logging_steps=1
    )
    model.model.layers[1].mlp.up_proj.weight.detach().add_(args.process_index)  # rank 0's count
    trainer = trainer_of(model, args, zogx_args={"num_samples": 5}, anchor=0.1)
    trainer.train()
    found = trainer.evaluate(ROWS[:3])
    assert found["eval_reward"] == pytest.approx(found["eval_rewards/varied/mean"])
    result = {"weights": flat(model), "scored": len(scored)}
    torch.save(result, f"{sys.argv[1]}/{args.process_index}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
