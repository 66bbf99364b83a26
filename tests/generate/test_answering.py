from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from assay.generate.answering import Characters, StopWords

TEXTS = st.text("ab 水é🦆👨\u200d\n", max_size=30)


def llama_like():
    """Marks spaces, strips the first one, and spells rare characters in bytes."""
    pieces = [*(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return core


def streamed(characters, tokens):
    return [*map(characters.add, tokens), characters.rest()]


@given(TEXTS, st.integers(1, 5))
def test_tokens_that_cut_through_characters(text, size):
    raw = text.encode()
    tokens = [raw[start : start + size] for start in range(0, len(raw), size)]
    characters = Characters(lambda some: b"".join(some).decode(errors="replace"))
    assert "".join(streamed(characters, tokens)) == text


@given(TEXTS)
def test_spaces_and_bytes_of_a_llama_tokenizer(text):
    core = llama_like()
    assert "".join(streamed(Characters(core.decode), core.encode(text).ids)) == text


def test_each_character_comes_as_soon_as_it_is_whole():
    core = llama_like()
    pieces = streamed(Characters(core.decode), core.encode("a水🦆 a").ids)
    assert pieces == ["a", "", "", "水", "", "", "", "🦆", " a", ""]


def test_a_continuation_keeps_its_first_space():
    core = llama_like()
    prompt, more = core.encode("b").ids, core.encode("a").ids
    assert streamed(Characters(core.decode, prompt), more) == [" a", ""]


def test_a_stray_byte_after_a_whole_character_does_not_end_the_stream():
    core = llama_like()
    pieces = streamed(
        Characters(core.decode), [*core.encode("水").ids, 0xFA, *core.encode("a").ids]
    )
    assert "".join(pieces).replace("\ufffd", "") == "水 a"


def test_a_prompt_that_ends_in_a_replacement_character_is_not_repeated():
    core = llama_like()
    prompt, more = core.encode("b\ufffd").ids, core.encode("a").ids
    assert streamed(Characters(core.decode, prompt), more) == [" a", ""]


def test_a_character_that_is_cut_off_is_left_out():
    core = llama_like()
    assert "".join(streamed(Characters(core.decode), core.encode("a🦆").ids[:-1])) == "a"


@given(st.lists(st.text("ab.", max_size=3), max_size=8), st.text("ab", min_size=1, max_size=4))
def test_nothing_of_a_stop_word_is_shown(pieces, word):
    words = StopWords([word])
    shown = "".join(streamed(words, pieces))
    assert (shown, words.found) == ("".join(pieces).partition(word)[0], word in "".join(pieces))


def test_the_earliest_of_several_stop_words():
    assert streamed(StopWords(["cd", "bcd", "x"]), ["ab", "c", "dx"]) == ["a", "", "", ""]
