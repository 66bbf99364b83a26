import ctypes
import os
import signal
import subprocess
import sys

import pytest

import assay
from assay import AssayError, Options

from builds import Builds
from tiny import write_model

KINDS = {
    "pytorch": ("pytorch", {}),
    "onnx": ("onnxruntime", {}),
    "static": ("onnxruntime", {"static": {"context": 128, "window": 8}}),
    "openvino": ("openvino", {}),
}
SYSTEM = "Be brief."
SHORT = Options(max_new_tokens=6)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It writes printable ASCII only, whose text gives its tokens back."""

    def ascii_only(model):
        model.lm_head.weight[94:] = 0

    root = tmp_path_factory.mktemp("talker")
    return Builds(write_model(root / "model", tie_word_embeddings=False, edit=ascii_only), root)


def load(builds, kind="onnx", **keys):
    runtime, own = KINDS[kind]
    return assay.load(builds.variant(runtime, "fp32", **own), threads=1, **keys)


def afresh(builds, messages, options=SHORT):
    """The last answer, from PyTorch with no cache."""
    return load(builds, "pytorch").generate(messages[:-1], options, system=SYSTEM).text


@pytest.mark.parametrize("kind", KINDS)
def test_each_turn_feeds_only_what_is_new(talker, kind):
    chat, fed = load(talker, kind).chat(SHORT, system=SYSTEM), 0
    for message in ("Hello", "And then?", "Bye"):
        answer = chat.say(message)
        assert answer.text == afresh(talker, chat.messages)
        assert (answer.cached_tokens, answer.rolled) == (fed, False)
        fed = answer.prompt_tokens + len(answer.tokens) - 1
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 3


@pytest.mark.parametrize("name", ["biased", "traced-jamba"])
def test_an_answer_whose_text_gives_other_tokens(builds_of, name):
    """Broken bytes come back as U+FFFD, so the cache is cut back, or reset if it cannot be."""
    chat = load(builds_of(name)).chat(SHORT, system=SYSTEM)
    first, second = chat.say("Hello"), chat.say("More")
    assert "\ufffd" in first.text or len(first.text) < len(first.tokens)
    assert second.text == afresh(builds_of(name), chat.messages)
    assert second.cached_tokens < first.prompt_tokens + len(first.tokens)


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_a_full_context_drops_the_oldest_turns(talker, kind):
    chat = load(talker, kind, context=64).chat(SHORT, system=SYSTEM)
    for number in range(9):
        answer = chat.say(f"Turn {number}" + "!" * (number % 3))
        assert (answer.finish, answer.prompt_tokens <= 64) == ("length", True)
    kept = [message["content"][:6] for message in chat.messages[::2]]
    assert kept == [f"Turn {number}" for number in range(chat.dropped_turns, 9)]
    assert 0 < chat.dropped_turns < 9
    chat.say("x" * 40)
    assert len(chat.messages) == 2
    assert chat.messages[-1]["content"] == afresh(talker, chat.messages)


def test_turns_are_dropped_in_mid_answer_too(talker):
    chat = load(talker, context=64).chat(Options(max_new_tokens=30), system=SYSTEM)
    chat.say("One")
    answer = chat.say("Two")
    assert answer.prompt_tokens + 30 > 64 > answer.prompt_tokens
    assert (answer.finish, len(answer.text), chat.dropped_turns) == ("length", 30, 1)


def test_a_static_cache_rolls_when_no_turn_is_left_to_drop(talker):
    folder = talker.variant("onnxruntime", "fp32", static={"context": 32, "window": 8})
    chat = assay.load(folder, threads=1).chat(Options(max_new_tokens=60))
    for message in ("One", "Two"):
        answer = chat.say(message)
        assert (answer.finish, answer.rolled, len(chat.messages)) == ("length", True, 2)
    assert answer.text == assay.load(folder, threads=1).generate("Two", chat._options).text


def test_a_message_that_cannot_fit_loses_nothing(talker):
    chat = load(talker).chat(SHORT, system=SYSTEM)
    chat.say("Hello")
    with pytest.raises(AssayError, match="the context holds 128"):
        chat.say("x" * 200)
    assert (len(chat.messages), chat.say("More").cached_tokens > 0) == (2, True)


@pytest.fixture
def ctrl_c():
    """A shell's background jobs start with it ignored."""
    if sys.platform == "linux":  # other tests' libraries may have left a freed signal stack
        disabled = (ctypes.c_size_t * 3)(0, 2, 0)
        assert ctypes.CDLL(None).sigaltstack(disabled, None) == 0
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_ctrl_c_keeps_the_partial_answer_and_the_cache(talker, ctrl_c):
    chat, pieces = load(talker).chat(SHORT, system=SYSTEM), []
    cut = chat.say("Hello", lambda piece: pieces.append(piece) or (len(pieces) == 3 and ctrl_c()))
    assert (cut.finish, chat.messages[-1]["content"]) == ("interrupted", "".join(pieces[:3]))
    answer = chat.say("More")
    assert answer.cached_tokens == cut.prompt_tokens + 2
    assert answer.text == afresh(talker, chat.messages)


def test_ctrl_c_after_openvino_models_were_freed(talker):
    code = """
import gc, os, signal, sys, assay
sys.modules["torch"] = None  # which transformers would import
signal.signal(signal.SIGINT, lambda *_: print("handled"))
models = [assay.load(sys.argv[1], threads=1) for _ in range(2)]
while models:
    models.pop(0), gc.collect()
os.kill(os.getpid(), signal.SIGINT)
"""
    command = [sys.executable, "-c", code, talker.variant("openvino", "fp32")]
    assert subprocess.check_output(command, text=True) == "handled\n"


def test_a_second_ctrl_c_within_a_call_costs_the_turn_and_the_cache(talker, ctrl_c, monkeypatch):
    model = load(talker, "pytorch")
    chat, session = model.chat(SHORT, system=SYSTEM), model._writer.session
    chat.say("Hello")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        run = session._run
        patch.setattr(session, "_run", lambda *given: (run(*given), ctrl_c(), ctrl_c()))
        chat.say("Lost")
    answer = chat.say("More")
    assert (len(chat.messages), answer.cached_tokens) == (4, 0)
    assert answer.text == afresh(talker, chat.messages)


@pytest.mark.parametrize("prompt", [["one", "two"], [{"role": "user"}], None, {"content": "x"}])
def test_a_prompt_of_another_shape(talker, prompt):
    with pytest.raises(AssayError, match="neither a text nor a list of messages"):
        load(talker).generate(prompt)


def test_a_model_with_no_template_generates_but_does_not_chat(tmp_path):
    (write_model(tmp_path / "model") / "chat_template.jinja").unlink()
    model = load(Builds(tmp_path / "model", tmp_path))
    assert model.generate("Hello", SHORT).prompt_tokens == 5
    for call in (model.chat, lambda: model.generate("Hello", system=SYSTEM)):
        with pytest.raises(AssayError, match="no chat template"):
            call()
