"""The generator gives what `generate` gives for each prompt alone, with less work."""

import contextlib

import pytest
import torch

import zogx
from tests import tiny
from tests.tiny import transformers

pytest.importorskip("accelerate")
from zogx.language import generation
from zogx.language.generation import Generator, Sampling

CPU = torch.device("cpu")
PREFIX = [9, 8, 7, 6, 5, 4]
PROMPTS = [PREFIX + list(range(20 + i, 21 + i + i % 4)) for i in range(8)]
ENDS = list(range(1, 259, 5))  # so that completions have many lengths


def model_of(kind):
    if kind == "sliding":
        model = tiny.model("mistral", torch.float64)
        model.config.sliding_window, model.config.num_key_value_heads = 4, 2
        return type(model)(model.config).double().eval()
    if kind == "mamba":
        torch.manual_seed(0)
        config = transformers.MambaConfig(vocab_size=259, hidden_size=16, num_hidden_layers=1)
        return transformers.MambaForCausalLM(config).eval()
    return tiny.model(kind, torch.float32 if kind == "gemma2" else torch.float64).eval()


def alone(model, prompt, count=12, **options):
    ids = torch.tensor([prompt], device=model.device)
    options = {"eos_token_id": ENDS, "attention_mask": torch.ones_like(ids), **options}
    return model.generate(ids, max_new_tokens=count, **options)[0, len(prompt) :].tolist()


@contextlib.contextmanager
def tokens_read(model):
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: shapes.append(tuple(args[0].shape))
    ):
        yield shapes


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "sliding", "mamba"])
def test_a_batch_has_the_completions_of_each_prompt_alone(device, kind):
    model = model_of(kind).to(device)
    expected = [alone(model, prompt) for prompt in PROMPTS]
    assert kind == "mamba" or len(set(map(len, expected))) > 1
    assert Generator(model, tiny.tokenizer(), 12, ENDS).all(PROMPTS, device) == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_members_side_by_side_write_what_each_writes_alone(device, kind):
    model = model_of(kind).to(device)
    options = {"sigma": 0.05, "num_samples": 2, "low_rank": 1, "seed": 0}
    population, expected = zogx.optim.SGD(model.parameters(), 0, **options).ask(), []
    for member in range(4):
        with population.member(member):
            expected += [alone(model, prompt) for prompt in PROMPTS]
    generator = Generator(model, tiny.tokenizer(), 12, ENDS)
    found = generator.batch(PROMPTS, device, 4, lambda rows: population.members(rows=rows))
    assert found == expected and found[:8] != found[8:16]


def test_the_prefix_is_read_once_and_finished_rows_leave():
    model = model_of("llama")
    generator = Generator(model, tiny.tokenizer(), 12, ENDS)
    generator.at_once(PROMPTS, CPU)
    with tokens_read(model) as shapes:
        lengths = list(map(len, generator.all(PROMPTS, CPU)))
    assert shapes[:2] == [(1, 6), (8, 4)]
    running = [sum(length > at for length in lengths) for at in range(1, max(lengths))]
    assert len(shapes) == 2 + len(running)
    assert all(need <= rows < need / 0.75 for (rows, _), need in zip(shapes[2:], running))


def test_samples_follow_the_models_probabilities_and_read_their_prompt_once(device):
    model, count = model_of("llama").to(device), 256
    draws = torch.rand(16, count, 1, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(draws, [transformers.TemperatureLogitsWarper(0.25)])
    with tokens_read(model) as shapes:
        found = Generator(model, tiny.tokenizer(), 1).all([PREFIX] * 16, device, sampling)
    assert device.type == "cuda" or set(shapes[1:]) == {(1, 5), (count, 1)}
    chances = (model(torch.tensor([PREFIX], device=device)).logits[0, -1] / 0.25).softmax(0).cpu()
    shares = torch.tensor(found).flatten().bincount(minlength=259) / len(found)
    errors = (chances * (1 - chances) / len(found)).sqrt()
    assert ((shares - chances).abs() < 4 * errors + 2 / len(found)).all() and shares.max() < 0.9


def test_samples_do_not_depend_on_the_free_memory(monkeypatch):
    model, draws = model_of("llama"), torch.rand(8, 4, 6)
    generator = Generator(model, tiny.tokenizer(), 6, ENDS)
    expected = generator.all(PROMPTS, CPU, Sampling(draws, []))
    # Keys and values of two layers, 24 hidden states for a prompt's token, and logits.
    sequence = 16 * (2 * 2 * 64 * 8) + 10 * (24 * 64 * 8) + 16 * 259
    for count in (3, 9):
        monkeypatch.setattr(generation, "free_bytes", lambda _, count=count: 4 * count * sequence)
        assert generator.at_once(PROMPTS, CPU) == count
        with tokens_read(model) as shapes:
            assert generator.all(PROMPTS, CPU, Sampling(draws, [])) == expected
        assert max(rows for rows, _ in shapes) <= count


@pytest.mark.parametrize("is_the_models", [False, True])
def test_a_completion_ends_with_its_stop_string(is_the_models):
    model, tokenizer = model_of("llama"), tiny.tokenizer()
    script = tokenizer.encode("ab</é>cd</é>")

    def recite(_, args, kwargs, output):
        output.logits[:, -1, script[kwargs["position_ids"].max()]] = 1e4

    model.register_forward_hook(recite, with_kwargs=True)
    model.generation_config.stop_strings = ["</é>"] if is_the_models else None
    generator = Generator(model, tokenizer, 12, stop_strings=None if is_the_models else "</é>")
    (found,) = generator.all([[5]], CPU)
    assert tokenizer.decode(found) == "ab</é>"
    assert generator.have_ended([found, found[:-1]]) == [True, False]


def test_the_models_own_penalty_is_ignored_and_its_least_length_holds():
    model = model_of("llama")
    model.generation_config.min_new_tokens = 3
    expected = [alone(model, prompt) for prompt in PROMPTS]
    model.generation_config.repetition_penalty = 0.01
    assert Generator(model, tiny.tokenizer(), 12, ENDS).all(PROMPTS, CPU) == expected


@pytest.mark.parametrize("is_in_members", [False, True])
def test_a_frozen_head_multiplies_all_rows_at_once(is_in_members):
    """torch would take a slice of the last positions by `bmm`, with a matrix for each row."""
    model = tiny.model().eval()
    model.lm_head.requires_grad_(False)
    optimizer = zogx.optim.SGD(model.parameters(), 0, sigma=0.01, num_samples=2, low_rank=1)
    inputs = []
    model.lm_head.register_forward_hook(lambda _, args, __: inputs.append(args[0]))
    for _ in range(2):  # the first block also finds the model's layers
        if is_in_members:
            with optimizer.ask().members(rows=2):
                model.generate(torch.tensor([PREFIX] * 8), max_new_tokens=1)
        else:
            Generator(model, tiny.tokenizer(), 1).all([[5, 6], [7, 8]], CPU)
    assert inputs[-1].shape[0] > 1 and all(x.is_contiguous() for x in inputs)
    assert not model.lm_head._forward_pre_hooks
