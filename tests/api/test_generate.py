"""The public API, against transformers' own `generate`."""

import shutil
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import assay
from assay import AssayError, Options
from assay.records import VariantManifest

import damage

PROMPTS = ["The capital of France is", "x", "水的沸点是🦆", "def fib(n):\n    return"]
KINDS = {
    "pytorch": ("pytorch", {}),
    "onnx": ("onnxruntime", {}),
    "static": ("onnxruntime", {"static": {"context": 64, "window": 8}}),
    "portable": ("onnxruntime", {"portable": True}),
    "openvino": ("openvino", {}),
}
SHORT = Options(max_new_tokens=24)


def load(folder, **keys):
    return assay.load(folder, threads=1, **keys)


@cache
def theirs(source, prompt, is_chat=False, **keys):
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    row = tokenizer(prompt).input_ids
    if is_chat:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
        row = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    keys = {"max_new_tokens": 24, "do_sample": False} | keys
    return model.generate(torch.tensor([row]), **keys)[0, len(row) :].tolist()


@pytest.fixture(scope="module")
def untied(builds_of):
    """Unlike a random model with a tied head, it does not just repeat a token."""
    return builds_of("biased")


@pytest.fixture(scope="module")
def model(untied):
    return load(untied.variant("onnxruntime", "fp32"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("which", ["untied", pytest.param("real", marks=pytest.mark.network)])
def test_greedy_tokens_alone_and_in_a_ragged_batch(which, kind, request):
    builds, (runtime, keys) = request.getfixturevalue(which), KINDS[kind]
    model = load(builds.variant(runtime, "fp32", **keys))
    expected = [theirs(builds.source, prompt) for prompt in PROMPTS]
    assert len({token for row in expected for token in row}) > 20
    assert [model.generate(prompt, SHORT, raw=True).tokens for prompt in PROMPTS] == expected
    assert [a.tokens for a in model.generate_many(PROMPTS, SHORT, raw=True, batch=3)] == expected
    chats = model.generate_many(PROMPTS, SHORT, system="Be brief.")
    assert [a.tokens for a in chats] == [theirs(builds.source, p, is_chat=True) for p in PROMPTS]


@pytest.mark.parametrize("name", ["traced-gpt2", "traced-jamba", "gemma3"])
def test_greedy_tokens_of_other_kinds_of_model(builds_of, name):
    builds = builds_of(name)
    answers = load(builds.variant("onnxruntime", "fp32")).generate_many(PROMPTS, SHORT, raw=True)
    assert [answer.tokens for answer in answers] == [theirs(builds.source, p) for p in PROMPTS]


def test_a_damaged_variant_gives_other_tokens(untied):
    damaged = load(damage.rotary_layout(untied, "onnxruntime", "fp32"))
    assert damaged.generate(PROMPTS[0], SHORT, raw=True).tokens != theirs(untied.source, PROMPTS[0])


def test_the_repetition_penalty(builds):
    model, plain = load(builds.variant("onnxruntime", "fp32")), theirs(builds.source, PROMPTS[0])
    answer = model.generate(PROMPTS[0], Options(max_new_tokens=24, repetition_penalty=3), raw=True)
    assert answer.tokens == theirs(builds.source, PROMPTS[0], repetition_penalty=3.0) != plain


def test_a_seed_decides_the_samples_whatever_the_batch(model):
    def sampled(seed, batch):
        options = Options(max_new_tokens=12, temperature=1.5, seed=seed)
        return [a.tokens for a in model.generate_many(["x"] * 3, options, batch=batch)]

    first = sampled(1, batch=3)
    assert first == sampled(1, batch=1) != sampled(2, batch=3)
    assert first[0] != first[1]
    assert sampled(None, batch=3) != sampled(None, batch=3)


def test_streamed_pieces_make_up_the_text(model, untied):
    pieces = []
    answer = model.generate(PROMPTS[0], SHORT, raw=True, on_text=pieces.append)
    whole = AutoTokenizer.from_pretrained(untied.source).decode(answer.tokens, True)
    assert "".join(pieces) == answer.text == whole.rstrip("\ufffd")
    assert (len(pieces) > 3, answer.prompt_tokens) == (True, len(PROMPTS[0]))
    assert min(answer.first_token_ms, answer.decode_tokens_per_s) > 0


def test_each_reason_to_end(model):
    def ended(**keys):
        return model.generate(PROMPTS[0], Options(max_new_tokens=24, **keys), raw=True)

    whole = ended()
    assert (whole.finish, len(whole.tokens)) == ("length", 24)
    word = [letter for letter in whole.text if letter != "\ufffd"][3]
    assert (ended(stop=word).text, ended(stop=word).finish) == (whole.text.split(word)[0], "stop")
    ends = [whole.tokens[9], whole.tokens[5]]
    first = min(map(whole.tokens.index, ends))
    assert (ended(end_tokens=ends).tokens, ended(end_tokens=ends).finish) == (
        whole.tokens[: first + 1],
        "end",
    )


def test_end_tokens_come_from_the_model_and_from_special_stop_words(model):
    codec = model._writer.codec
    assert codec.ends(Options()) == {257, 10}
    assert codec.ends(Options(stop=["<s>", "a"])) == {257, 10, 256}


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "pytorch"])
def test_a_row_that_fills_the_context_does_not_cut_the_others_short(untied, runtime):
    model = load(untied.variant(runtime, "fp32"), context=28)
    long, short = model.generate_many(PROMPTS[:2], SHORT, raw=True)
    assert (long.finish, long.tokens) == ("context", theirs(untied.source, PROMPTS[0])[:5])
    assert short.tokens == theirs(untied.source, PROMPTS[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate(""), "the prompt is empty"),
        (lambda m: m.generate("\udcff"), "not valid Unicode"),
        (lambda m: m.generate("x" * 200), "has 203 tokens, and the context holds 128"),
        (lambda m: m.generate("x", system="y", raw=True), "Leave raw out"),
        (lambda m: m.generate("x", Options(end_tokens=[999])), "not among the model's 272"),
        (lambda m: m.generate_many(["x", "x" * 200]), "prompt 2: "),
        (lambda m: m.generate_many("x"), "Pass a list"),
        (lambda m: m.generate_many(["x"], batch=0), "batch is 0"),
    ],
)
def test_bad_requests(model, call, message):
    with pytest.raises(AssayError, match=message):
        call(model)


def test_bad_folders(untied, tmp_path):
    folder = shutil.copytree(untied.variant("onnxruntime", "fp32"), tmp_path / "copy")
    for wrong in (tmp_path, untied.source, "x" * 5000):
        with pytest.raises(AssayError, match="is not a variant's folder"):
            load(wrong)
    with pytest.raises(AssayError, match="Use 1 to 128"):
        load(folder, context=129)
    VariantManifest.read(folder).model_copy(update={"runs_own_code": True}).write(folder)
    with pytest.raises(AssayError, match="--trust-remote-code"):
        load(folder)
    with (folder / "model.onnx.data").open("r+b") as file:
        file.truncate(1000)
    with pytest.raises(AssayError, match="has changed since it was written"):
        load(folder, trust_remote_code=True)


def test_arguments_of_the_wrong_type(builds):
    model = assay.load(folder := builds.variant("onnxruntime", "fp32"))
    for name, call in [
        ("options", lambda: model.chat("Be brief")),
        ("options", lambda: model.generate("x", None)),
        ("options", lambda: model.generate_many(["x"], {"top_k": 1})),
        ("batch", lambda: model.generate_many(["x"], batch="2")),
        ("threads", lambda: assay.load(folder, threads=1.5)),
        ("context", lambda: assay.load(folder, context="64")),
    ]:
        with pytest.raises(assay.AssayError, match=f"^{name} is "):
            call()
