"""Score a quantized model with lowbit eval and with transformers, and compare their figures, time and memory.

Each side is a fresh process, so its time includes starting up.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from common import measure

CONTEXT = 512


def score_in_transformers(original: str, model: str, text: Path, count: int) -> dict[str, float]:
    """Runs both models in float32, a window at a time."""
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    def load(source: str) -> torch.nn.Module:
        loaded = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        loaded(torch.tensor([[0]]))  # The first call unpacks the weights, some to bf16.
        return torch.nn.Module.float(loaded)

    torch.set_grad_enabled(False)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(original)  # AutoTokenizer may replace steps of tokenizer.json.
    ids = tokenizer.encode(text.read_text(), add_special_tokens=False)
    pair, sums = [load(original), load(model)], torch.zeros(2, dtype=torch.float64)
    for window in torch.tensor(ids[: count * CONTEXT]).view(count, 1, CONTEXT):
        want, got = (side(window, use_cache=False).logits[0, :-1].log_softmax(-1) for side in pair)
        sums[0] += torch.nn.functional.nll_loss(got, window[0, 1:])
        sums[1] += torch.nn.functional.kl_div(got, want, reduction="batchmean", log_target=True)
    return {"perplexity": (sums[0] / count).exp().item(), "kl": sums[1].item() / count}


def print_row(name: str, command: list[str], threads: int) -> None:
    run = measure(command, OMP_NUM_THREADS=str(threads))
    score = json.loads(run.output.splitlines()[-1])[-1]
    costs = f"{run.seconds:.1f} | {run.cpu_seconds:.1f} | {run.mebibytes:.0f}"
    print(f"| {name} | {score['perplexity']:.4f} | {score['kl']:.6f} | {costs} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "eval/text.txt")
    parser.add_argument("--windows", type=int, default=4, help=f"of {CONTEXT} tokens each")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        print(json.dumps([score_in_transformers(args.original, args.model, args.text, args.windows)]))
        return
    flags = [f"--against={args.original}", f"--text={args.text}", f"--windows={args.windows}", f"--threads={args.threads}", "--json"]
    print("| Scorer | Perplexity | KL | Seconds | CPU seconds | MiB |\n|---|--:|--:|--:|--:|--:|")
    print_row("`lowbit eval`", [os.environ["LOWBIT"], "eval", args.model, *flags], args.threads)
    print_row("transformers", [sys.executable, *sys.argv, "--peer"], args.threads)


if __name__ == "__main__":
    main()
