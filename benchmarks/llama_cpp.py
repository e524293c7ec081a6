"""Race a decoding step of heavy.py's small Llama against llama.cpp, in 16, 8 and 4 bits.

It needs `pip install gguf`, and `llama-bench` and `llama-quantize` on the path, built for this
processor. Both sides have random weights, the same threads, and 700 tokens in the cache.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import gguf
import torch

sys.path.insert(0, str(Path(__file__).with_name("yardstick")))
import heavy
import race

SHAPE, FILLED, TOKENS, ROUNDS = heavy.SMALL, 700, 32, 3
FORMATS = {"BF16": heavy.Linear, "Q8_0": heavy.Int8Linear, "Q4_0": heavy.Int4Linear}


def write_model(path: Path) -> None:
    s, writer = SHAPE, gguf.GGUFWriter(path, "llama")
    shared = s.width // s.heads * s.kv_heads
    writer.add_context_length(1024)
    writer.add_embedding_length(s.width)
    writer.add_block_count(s.layers)
    writer.add_feed_forward_length(s.hidden)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(s.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(s.words)
    writer.add_tokenizer_model("no_vocab")
    rows = {"attn_q": s.width, "attn_k": shared, "attn_v": shared, "attn_output": s.width}
    rows |= {"ffn_gate": s.hidden, "ffn_up": s.hidden}
    layer: dict[str, tuple[int, ...]] = {name: (n, s.width) for name, n in rows.items()}
    layer |= {"ffn_down": (s.width, s.hidden), "attn_norm": (s.width,), "ffn_norm": (s.width,)}
    shapes = {f"blk.{n}.{name}": shape for n in range(s.layers) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("token_embd", "output"), (s.words, s.width))
    for name, shape in {**shapes, "output_norm": (s.width,)}.items():
        writer.add_tensor(f"{name}.weight", (torch.randn(shape) * shape[-1] ** -0.5).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return done.stdout


def their_seconds(path: Path) -> float:
    settings = "-t", torch.get_num_threads(), "-p", 0, "-d", FILLED, "-n", TOKENS, "-r", 3
    (result,) = json.loads(run("llama-bench", "-m", path, *settings, "-o", "json"))
    return float(1 / median(result["samples_ts"]))


def main() -> None:
    print(f"{'ms a token':12}{'llama.cpp':>12}{'Polyfuse':>12}")
    with tempfile.TemporaryDirectory() as folder:
        write_model(whole := Path(folder, "f32.gguf"))
        for name, linear in FORMATS.items():
            run("llama-quantize", "--pure", whole, path := Path(folder, "model.gguf"), name)
            ours = race.Runner("polyfuse", lambda d, x=linear: heavy.decoding(d, 1, x), "cpu")
            ours.first_call()
            rounds = [(their_seconds(path), ours.seconds(3 * TOKENS)) for _ in range(ROUNDS)]
            times = map(median, zip(*rounds, strict=True))
            print(
                f"{name:12}", *(f"{seconds * 1e3:12.1f}" for seconds in times), sep="", flush=True
            )


if __name__ == "__main__":
    main()
