"""examples/chat.py, on tiny files. transformers is the reference, with the same weights dequantised."""

import itertools
import re
import runpy
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf.vocab import bytes_to_unicode
from support import ROOT, assert_within, floats, needs_kernels

pytestmark = needs_kernels
chat = SimpleNamespace(**runpy.run_path(ROOT / "examples" / "chat.py"))

BYTES = bytes_to_unicode()
MERGES = ["h e", "Ġ t", "Ġt he", "1 2", "12 3", "123 4", "Ġ Ġ", "' S"]
CONTROLS = ["<|im_start|>", "<|im_end|>"]
TOKENS = [*BYTES.values(), *(merge.replace(" ", "") for merge in MERGES), *CONTROLS]
BYTE_PAIRS = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [gguf.TokenType.CONTROL if x in CONTROLS else 1 for x in TOKENS],
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.chat_template": "{% for x in messages %}<|im_start|>{{ x.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}",
}
WIDTH, HIDDEN, HEADS, KV_HEADS, LAYERS, CONTEXT, THETA = 64, 96, 4, 2, 2, 48, 500.0
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
MODELS = {  # the architecture, the depth of a head, whether the embedding is tied, and the rotary scaling
    "llama": ("llama", 16, True, {"rope_type": "default"}),
    "llama3": ("llama", 16, False, LLAMA3_ROPE),
    "qwen2": ("qwen2", 16, False, {"rope_type": "linear", "factor": 2.0}),
    "qwen3": ("qwen3", 32, True, {"rope_type": "default"}),
}
KINDS = {"token_embd.weight": "Q8_0", "blk.0.attn_v.weight": "F16"}  # other matrices are Q4_0


def write(path, architecture, settings, tensors=None):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in (tensors or {}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tiny_model(name):
    """The arguments of `write` for a random model, and that model in transformers."""
    architecture, depth, tied, rope = MODELS[name]
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(TOKENS),
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=depth,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=tied,
        rope_parameters={"rope_theta": THETA, **rope},
    )
    reference = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    settings = {
        "block_count": LAYERS,
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": THETA,
        **({"attention.key_length": depth} if depth * HEADS != WIDTH else {}),
    }
    tensors = {}
    if rope["rope_type"] == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "llama3":
        slowing = THETA ** -(np.arange(0, depth, 2) / depth) / reference.model.rotary_emb.inv_freq.numpy()
        tensors["rope_freqs.weight"] = np.float32(slowing), None

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], LAYERS)
    for key, parameter in reference.named_parameters():
        stored_as = names.get_name(key, try_suffixes=(".weight", ".bias"))
        is_matrix = parameter.ndim == 2
        kind = gguf.GGMLQuantizationType[KINDS.get(stored_as, "Q4_0") if is_matrix else "F32"]
        data = gguf.quantize(floats(*parameter.shape) / 8 + ("norm" in key), kind)
        parameter.copy_(torch.tensor(gguf.dequantize(data, kind)))
        if architecture == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            data = data.reshape(-1, 2, depth // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        tensors[stored_as] = data, kind
    settings = {f"{architecture}.{key}": value for key, value in settings.items()}
    return (architecture, settings | BYTE_PAIRS, tensors), reference


def logits_of(reference, ids):
    return reference(torch.tensor([ids])).logits[0].numpy()


def perplexity(logits, ids):
    return torch.nn.functional.cross_entropy(torch.tensor(logits[:-1]), torch.tensor(ids[1:])).exp().item()


def run(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["chat.py", *map(str, words)])
    chat.main()


@pytest.mark.parametrize(("compute", "tolerance"), [(None, 0.005), ("int8", 0.1)])
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_perplexity_agree_with_transformers(name, compute, tolerance, tmp_path):
    contents, reference = tiny_model(name)
    model = chat.Model(chat.File(write(tmp_path / "model", *contents)), 1000, compute=compute)
    ids = np.random.default_rng(0).integers(len(TOKENS), size=CONTEXT).tolist()
    expected = logits_of(reference, ids)
    bound = 2 * tolerance * expected.std()

    all_at_once = model.step(np.array(ids), model.caches, CONTEXT)
    assert_within(all_at_once, expected, bound)
    assert perplexity(all_at_once, ids) == pytest.approx(perplexity(expected, ids), rel=tolerance / 10)
    model.rewind()
    in_steps = [model(ids[:-3]), *(model([token]) for token in ids[-3:])]
    assert_within(in_steps, expected[-4:], bound)


def test_the_greedy_answer_is_that_of_transformers(tmp_path, monkeypatch, capsys):
    contents, reference = tiny_model("qwen2")
    start, end = map(TOKENS.index, CONTROLS)
    ids = [start, TOKENS.index("he"), end, start]
    for _ in range(20):
        ids.append(int(logits_of(reference, ids)[-1].argmax()))
    answer = list(itertools.takewhile(end.__ne__, ids[4:]))
    byte_of = {character: byte for byte, character in BYTES.items()}
    text = bytes(byte_of[x] for token in answer if token != start for x in TOKENS[token])

    monkeypatch.setitem(chat.main.__globals__, "PROMPT_CHUNK", 3)
    run(monkeypatch, write(tmp_path / "model", *contents), "he", "--temperature=0", "--tokens=20", "--exact")
    printed, _, last_line = capsys.readouterr().out[:-1].rpartition("\n")
    assert len(answer) > 5
    assert printed == text.decode(errors="replace")
    assert re.fullmatch(rf"\[{len(answer)} tokens, [\d.]+ tokens/s\]", last_line)


@pytest.mark.parametrize(
    ("split", "pieces"),
    [
        ("qwen2", "Ġthe 1 2 3 4 'S <|im_end|> Ã ©"),
        ("llama-bpe", "Ġthe 123 4 'S <|im_end|> Ã ©"),
        ("smollm", "Ġthe 1 2 3 4 ' S <|im_end|> Ã ©"),
        ("gpt-2", "Ġthe 1234 ' S <|im_end|> Ã ©"),
    ],
)
def test_each_way_to_cut_text(split, pieces, tmp_path):
    file = chat.File(write(tmp_path / "model", "llama", BYTE_PAIRS | {"tokenizer.ggml.pre": split}))
    tokenizer = chat.read_tokenizer(file)
    ids = tokenizer.encode(" the1234'S<|im_end|>é").ids
    assert [TOKENS[index] for index in ids] == pieces.split()
    assert tokenizer.decode(ids) == " the1234'Sé"


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(tmp_path):
    tokens = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc", "▁a"]
    settings = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [{"bc": -1.0, "ab": -2.0, "▁a": -3.0}.get(x, -9.0) for x in tokens],
        "tokenizer.ggml.token_type": [3, *[6] * 256, *[1] * 7],
        "tokenizer.ggml.bos_token_id": 0,
    }
    file = chat.File(write(tmp_path / "model", "llama", settings))
    tokenizer = chat.read_tokenizer(file)
    ids, _ = chat.encode_prompt(file, tokenizer, "abc abé")
    assert [tokens[index] for index in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == " abc abé"


@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.95, 1])
@pytest.mark.parametrize("top_k", [0, 1, 40, 5000])
@pytest.mark.parametrize("temperature", [0.1, 1, 20])
def test_sampling_has_the_odds_of_a_full_sort(temperature, top_k, top_p):
    logits, found = 3 * floats(3000), np.zeros(3000)
    order = np.argsort(-logits)[: top_k or None]
    odds = torch.softmax(torch.tensor(logits[order]).double() / temperature, 0).numpy()
    odds[odds.cumsum() - odds >= top_p] = 0
    expected = np.bincount(order, odds / odds.sum(), len(logits))

    def choice(ids, p):
        found[ids] = p
        return ids[0]

    chat.sample(logits, SimpleNamespace(choice=choice), temperature, top_k, top_p)
    assert_within(found, expected, 1e-6)


def test_a_damaged_or_foreign_file_gets_one_line(tmp_path, monkeypatch, capsys):
    (architecture, settings, tensors), _ = tiny_model("llama")
    path, up = tmp_path / "model", "blk.1.ffn_up.weight"

    def complaint():
        with pytest.raises(SystemExit) as stop:
            run(monkeypatch, path, "he")
        assert re.fullmatch(f"cannot answer from {re.escape(str(path))}: .+", stop.value.code)
        assert capsys.readouterr() == ("", "")
        return stop.value.code

    assert "No such file" in complaint()
    whole = write(path, architecture, settings, tensors).read_bytes()
    for damaged in (b"", b"PK\3\4" + whole[4:], whole[:20], whole[:2000], whole[:-1000]):
        path.write_bytes(damaged)
        assert "not a whole GGUF file" in complaint()

    write(path, "bert", {})
    assert "its architecture is 'bert'" in complaint()
    for words, changes in {
        "'rwkv'": {"tokenizer.ggml.model": "rwkv"},
        "'yarn'": {"llama.rope.scaling.type": "yarn"},
        "no 'blk.2.attn_norm.weight'": {"llama.block_count": 3},
        "no use for its tensor blk.1.": {"llama.block_count": 1},
        "its heads do not fit": {"llama.rope.dimension_count": 2**30},
        "the prompt has 4 tokens": {"llama.context_length": 4},
    }.items():
        write(path, architecture, settings | changes, tensors)
        assert words in complaint()
    for words, changes in {
        f"{up}: kind is 'IQ2_XXS'": {
            up: (np.zeros((HIDDEN, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)
        },
        f"{up}: data has a scale that is not finite": {up: (tensors[up][0] | 0xFF, tensors[up][1])},
        "logits are not finite": {"output_norm.weight": (np.full(WIDTH, np.nan, np.float32), None)},
    }.items():
        write(path, architecture, settings, tensors | changes)
        assert words in complaint()
