"""Answers a prompt with a Llama or Qwen model from a GGUF file. Each step of the model is one native call.

    python examples/chat.py MODEL.gguf "Why is the sky blue?" --temperature 0

Needs the `chat` extra.
"""

import argparse
import json
import struct
import sys
import time

import gguf
import jinja2.sandbox
import numpy as np
from tokenizers import Tokenizer

import brgemm

ARCHITECTURES = ("llama", "qwen2", "qwen3")
PROMPT_CHUNK = 512  # tokens in one step, which bounds its memory
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,DIGITS}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = ("llama-bpe", "llama3")
SPLITS = {  # a file only names the way in which its text is cut before merging
    **dict.fromkeys(LLAMA3, (WORDS.replace("DIGITS", "3"),)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], (WORDS.replace("DIGITS", "1"),)),
    **dict.fromkeys(["default", "gpt-2"], (GPT2_WORDS,)),
    "smollm": (r"\p{N}", GPT2_WORDS),
}
ENDS = ("<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end_of_text|>")  # beside the file's own


class File(gguf.GGUFReader):
    def __init__(self, path):
        try:
            super().__init__(path)
        except (ValueError, LookupError, OverflowError, struct.error) as error:
            raise ValueError(f"it is not a whole GGUF file ({error})") from error
        self.settings = {name: field.contents() for name, field in self.fields.items()}
        self.architecture = self.settings["general.architecture"]
        if self.architecture not in ARCHITECTURES:
            raise ValueError(f"its architecture is {self.architecture!r}, not one of {ARCHITECTURES}")

    def section(self, prefix):
        return {key.removeprefix(prefix): x for key, x in self.settings.items() if key.startswith(prefix)}

    def _get_field_parts(self, start, kind):
        """A list in one piece. The package makes arrays for each item, in many seconds for a vocabulary."""
        if kind != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(start, kind)
        data, at = memoryview(self.data), start + 12
        item_kind, count = struct.unpack_from("<IQ", data, start)
        if item_kind != gguf.GGUFValueType.STRING:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[item_kind], count, at)
            return 12 + numbers.nbytes, [numbers], [0], [kind]
        texts = []
        for _ in range(count):
            (size,) = struct.unpack_from("<Q", data, at)
            at += 8 + size
            texts.append(str(data[at - size : at], "utf-8", "replace"))
        return at - start, [np.array(texts, object)], [0], [kind]


class Model:
    """`model(ids)` reads more tokens, up to `capacity` in all, and gives the logits for the next."""

    def __init__(self, file, capacity, *, compute="int8", threads=None):
        architecture = file.architecture
        config = file.section(f"{architecture}.")
        unread = {tensor.name: tensor for tensor in file.tensors}

        def vector(name):
            tensor = unread.pop(name, None)
            return tensor and np.array(gguf.dequantize(tensor.data, tensor.tensor_type))

        def read(name):  # not from the file's mapping, whose pages would stay in memory beside the layers
            tensor = unread.pop(name)
            data = np.fromfile(file.data.filename, np.uint8, tensor.n_bytes, offset=tensor.data_offset)
            rows = data.reshape(len(tensor.data), -1)
            try:
                return brgemm.QuantizedWeights.from_gguf(rows, tensor.tensor_type)
            except brgemm.InvalidArgumentError as error:
                raise ValueError(f"in {name}: {error}") from error

        def part(name):
            """A layer, or the gains of a norm."""
            if unread[f"{name}.weight"].data.ndim == 1:
                return vector(f"{name}.weight")
            is_float = unread[f"{name}.weight"].tensor_type.name in ("F32", "F16", "BF16")
            options = {"compute": None if is_float else compute, "threads": threads}
            return brgemm.InnerProduct(read(f"{name}.weight"), vector(f"{name}.bias"), **options)

        self.embedding = part("token_embd")
        self.output = part("output") if "output.weight" in unread else self.embedding
        self.output_norm = part("output_norm")
        names = ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"]
        names += ["ffn_norm", "ffn_gate", "ffn_up", "ffn_down"]
        names += ["attn_q_norm", "attn_k_norm"] if architecture == "qwen3" else []
        self.blocks = [{x: part(f"blk.{i}.{x}") for x in names} for i in range(config["block_count"])]
        slowing = vector("rope_freqs.weight")  # of each frequency, from Llama 3.1 on
        if unread:
            raise ValueError(f"this example has no use for its tensor {next(iter(unread))}")

        heads = config["attention.head_count"]
        kv_heads = config.get("attention.head_count_kv", heads)
        self.depth = config.get("attention.key_length", config["embedding_length"] // heads)
        turned = config.get("rope.dimension_count", self.depth)
        rows = {tensor.name: len(tensor.data) for tensor in file.tensors}
        if kv_heads * self.depth != rows["blk.0.attn_k.weight"] or turned > self.depth:
            raise ValueError("the sizes of its heads do not fit its tensors")
        self.eps = config["attention.layer_norm_rms_epsilon"]
        self.interleaved = architecture == "llama"  # its converter permutes each head of q and k
        if (scaling := config.get("rope.scaling.type", "linear")) not in ("none", "linear"):
            raise ValueError(f"its positions are scaled by {scaling!r}, which this example lacks")
        frequencies = config.get("rope.freq_base", 1e4) ** -(np.arange(0, turned, 2) / turned)
        frequencies /= 1 if slowing is None else slowing
        if scaling == "linear":
            frequencies /= config.get("rope.scaling.factor") or config.get("rope.scale_linear") or 1
        self.capacity = min(capacity, config.get("context_length", capacity))
        angles = np.outer(np.arange(self.capacity), frequencies)
        self.cos, self.sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))
        self.caches = [brgemm.KVCache(kv_heads, self.depth, self.capacity) for _ in self.blocks]
        self.step = brgemm.program(self.forward, threads=threads)

    def forward(self, ids, caches, outputs):
        """The logits after each of the last `outputs` tokens."""
        x = self.embedding.lookup(ids)
        for block, cache in zip(self.blocks, caches, strict=True):
            h = brgemm.rms_norm(x, block["attn_norm"], self.eps)
            q, k, v = (block[f"attn_{name}"](h).reshape(len(ids), -1, self.depth) for name in "qkv")
            if "attn_q_norm" in block:
                q = brgemm.rms_norm(q, block["attn_q_norm"], self.eps)
                k = brgemm.rms_norm(k, block["attn_k_norm"], self.eps)
            q, k, v = (heads.swapaxes(0, 1) for heads in (q, k, v))
            q, k = (brgemm.rope(y, self.cos, self.sin, cache, interleaved=self.interleaved) for y in (q, k))
            seen = brgemm.attention(q, k, v, cache=cache, causal=True)
            if block is self.blocks[-1]:  # the other tokens matter only through the caches
                x, seen = x[-outputs:], seen[:, -outputs:]
            x = x + block["attn_output"](seen.swapaxes(0, 1).reshape(len(x), -1))
            h = brgemm.rms_norm(x, block["ffn_norm"], self.eps)
            x = x + block["ffn_down"](brgemm.activate(block["ffn_gate"](h), "silu") * block["ffn_up"](h))
        return self.output(brgemm.rms_norm(x, self.output_norm, self.eps))

    def __call__(self, ids):
        for start in range(0, len(ids), PROMPT_CHUNK):
            logits = self.step(np.array(ids[start : start + PROMPT_CHUNK]), self.caches, 1)
        return logits[0]

    def rewind(self, length=0):
        for cache in self.caches:
            cache.truncate(length)


def read_tokenizer(file):
    """By way of the library's JSON, which is the same in all its versions."""
    config = file.section("tokenizer.ggml.")
    tokens, split = config["tokens"], config.get("pre", "default")
    ids = {token: index for index, token in enumerate(tokens)}
    if config["model"] == "llama":  # SentencePiece, whose merges follow from its scores
        by_score = (tokens[index] for index in np.argsort(np.negative(config["scores"]), kind="stable"))
        merges = [(x[:i], x[i:]) for x in by_score for i in range(1, len(x)) if x[:i] in ids and x[i:] in ids]
        model = {"merges": merges, "byte_fallback": True}
        prefix = [{"type": "Prepend", "prepend": "▁"}] if config.get("add_space_prefix", True) else []
        hide, show = ({"type": "Replace", "pattern": {"String": a}, "content": b} for a, b in (" ▁", "▁ "))
        stages = {
            "normalizer": {"type": "Sequence", "normalizers": [*prefix, hide]},
            "decoder": {"type": "Sequence", "decoders": [show, {"type": "ByteFallback"}]},
        }
    elif config["model"] == "gpt2" and split in SPLITS:
        model = {"merges": [x.split(" ") for x in config["merges"]], "ignore_merges": split in LLAMA3}
        cut = {"type": "Split", "behavior": "Isolated", "invert": False}
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        cuts = [*({**cut, "pattern": {"Regex": pattern}} for pattern in SPLITS[split]), as_bytes]
        stages = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts}, "decoder": as_bytes}
    else:
        raise ValueError(f"its tokeniser is {config['model']!r} with {split!r}, which this example lacks")
    as_written = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    whole = [
        {"id": index, "content": tokens[index], "special": kind == gguf.TokenType.CONTROL, **as_written}
        for index, kind in enumerate(config.get("token_type", []))
        if kind in (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    ]
    stages |= {"version": "1.0", "model": {"type": "BPE", "vocab": ids, **model}, "added_tokens": whole}
    tokenizer = Tokenizer.from_str(json.dumps(stages))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1 on


def encode_prompt(file, tokenizer, prompt):
    """The prompt's tokens, in the file's chat template if it has one; and the tokens that end an answer."""
    config = file.section("tokenizer.ggml.")
    special = {x: config[f"{x}_token_id"] for x in ("bos", "eos", "eot") if f"{x}_token_id" in config}
    if template := file.settings.get("tokenizer.chat_template"):
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        prompt = jinja.from_string(template).render(
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            strftime_now=time.strftime,
            **{f"{name}_token": config["tokens"][index] for name, index in special.items()},
        )
    ids = tokenizer.encode(prompt).ids
    wants_bos = config.get("add_bos_token", config["model"] == "llama" or config.get("pre") in LLAMA3)
    if wants_bos and "bos" in special and ids[:1] != [special["bos"]]:
        ids.insert(0, special["bos"])
    return ids, {special.get("eos"), special.get("eot"), *map(tokenizer.token_to_id, ENDS)}


def sample(logits, generator, temperature, top_k, top_p):
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise ValueError("its logits are not finite")
    if not temperature:
        return best
    ids = np.argpartition(logits, -top_k)[-top_k:] if 0 < top_k < len(logits) else np.arange(len(logits))
    odds = np.exp(np.float64(logits[ids] - logits[best]) / temperature)
    if top_p < 1:
        # The tokens below this bound come to less than 1 - top_p together, so they need no sorting.
        likely = np.flatnonzero(odds >= (1 - top_p) * odds.mean())
        likely = likely[np.argsort(-odds[likely])]
        kept = likely[: np.searchsorted(odds[likely].cumsum(), top_p * odds.sum()) + 1]
        ids, odds = ids[kept], odds[kept]
    return int(generator.choice(ids, p=odds / odds.sum()))


def answer(args):
    file = File(args.model)
    tokenizer = read_tokenizer(file)
    ids, ends = encode_prompt(file, tokenizer, args.prompt)
    model = Model(file, len(ids) + args.tokens, compute=None if args.exact else "int8", threads=args.threads)
    if not 0 < len(ids) < model.capacity:
        raise ValueError(f"the prompt has {len(ids)} tokens, and must have 1 to {model.capacity - 1}")
    model(ids[:1])  # traces the step for one token, so that the answer does not pause after its first
    model.rewind()
    logits = model(ids)

    generator = np.random.default_rng(args.seed)
    count, unprinted, start = 0, [], time.perf_counter()
    while len(ids) + count < model.capacity:
        if (token := sample(logits, generator, args.temperature, args.top_k, args.top_p)) in ends:
            break
        unprinted.append(token)
        if not (text := tokenizer.decode(unprinted)).endswith("\ufffd"):  # a token may be part of a character
            print(text, end="", flush=True)
            unprinted.clear()
        logits = model([token])
        count += 1
    rate = count / (time.perf_counter() - start)
    print(f"{tokenizer.decode(unprinted)}\n[{count} tokens, {rate:.1f} tokens/s]")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=256, help="the most in the answer")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=40, help="0 keeps every token")
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--exact", action="store_true", help="do not round activations to 8 bits")
    args = parser.parse_args()
    if not (args.tokens > 0 and args.temperature >= 0 and args.top_k >= 0 and 0 < args.top_p <= 1):
        parser.error("--tokens must be positive, --temperature and --top-k at least 0, and --top-p in (0, 1]")
    try:
        with np.errstate(all="ignore"):
            answer(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # a damaged file makes the libraries raise nearly anything
        reason = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        sys.exit(f"cannot answer from {args.model}: {reason}")


if __name__ == "__main__":
    main()
