"""Calibrates a real model with lowbit and with llm-compressor on the same windows, and scores both.

Each case runs in a process of its own, whose CPU time and peak memory are shown. transformers
then scores the result in float32, on a text of your choice and on Python's language reference.

AWQ's search for channel scales is slow, and does not depend on the rounding that follows. It is
run once, and its cost is added to that of each case that starts from its result.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from common import measure
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 512
GROUP = 64

OURS = {
    "int4": ["--scheme", "int4", "--group-size", str(GROUP)],
    "nvfp4": ["--scheme", "nvfp4"],
    "int8": ["--scheme", "int8"],
    "fp8": ["--scheme", "fp8"],
}
# llm-compressor's preset, the observer of its weights, and its methods.
AWQ_SEARCH = "awq-int4"
PEERS = {
    AWQ_SEARCH: ("W4A16", None, ["awq"]),
    "gptq-int4": ("W4A16", None, ["gptq"]),
    "gptq-int4-imatrix": ("W4A16", "imatrix_mse", ["gptq"]),
    "awq-int4-imatrix": ("W4A16", "imatrix_mse", []),
    "awq-gptq-int4-imatrix": ("W4A16", "imatrix_mse", ["gptq"]),
    "gptq-nvfp4-imatrix": ("NVFP4A16", "nvfp4_expanded_imatrix", ["gptq"]),
    "smooth-gptq-int8": ("W8A8", None, ["smooth", "gptq"]),
    "gptq-fp8": ("FP8_DYNAMIC", None, ["gptq"]),
}


def windows(model: str, text: str, count: int) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(ids[: count * CONTEXT]).view(count, CONTEXT)


def starts_from_awq(case: str) -> bool:
    return case.startswith("awq") and case != AWQ_SEARCH


def run_peer(case: str, model: str, output: Path, text: Path, samples: int) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
    from llmcompressor.pipelines.cache import IntermediatesCache

    if not torch.cuda.is_available():  # AWQ pins memory for a GPU, and fails if there is none
        IntermediatesCache.pin_memory = lambda *_: None
    preset, observer, methods = PEERS[case]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if preset == "W4A16":
        scheme.weights.group_size = GROUP
    if observer:
        scheme.weights.observer = observer
    recipe = [AWQModifier()] if "awq" in methods else []
    if "smooth" in methods:
        recipe.append(SmoothQuantModifier(smoothing_strength=0.8))
    rounding = GPTQModifier if "gptq" in methods else QuantizationModifier
    recipe.append(rounding(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    ids = windows(model, text.read_bytes().decode(), samples)
    data = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    searched = output.with_name(AWQ_SEARCH + ".pt")
    if starts_from_awq(case):
        loaded.load_state_dict(torch.load(searched))
    names = list(loaded.state_dict())
    oneshot(model=loaded, dataset=data, recipe=recipe, max_seq_length=CONTEXT, num_calibration_samples=samples)
    if case == AWQ_SEARCH:
        weights = loaded.state_dict()  # scaled, and not rounded until they are saved
        torch.save({name: weights[name] for name in names}, searched)
    loaded.save_pretrained(output, save_compressed=True)


def widen(model: torch.nn.Module, _inputs: object) -> None:
    """Casts to float32 after the loader's own hook, which unpacks some formats to bf16."""
    torch.nn.Module.float(model)


@torch.no_grad()
def predict(path: str, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    model.register_forward_pre_hook(widen)
    for window in tokens:
        yield model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("evaluation", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--windows", type=int, default=4, help="of each text that is scored")
    parser.add_argument("--cases", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--keep", type=Path, help="a folder for the results; cases that it has are not run again")
    parser.add_argument("--peer-output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    model = args.model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    if args.peer_output:
        run_peer(args.cases[0], model, args.peer_output, args.calibration, args.samples)
        return

    def cost(case: str, folder: Path) -> tuple[float, float]:
        """Runs a case unless the folder has it, and returns its CPU seconds and MiB."""
        before = cost(AWQ_SEARCH, folder) if starts_from_awq(case) else (0.0, 0.0)
        output, record = str(folder / case), folder / f"{case}.json"
        if not record.exists():
            command = [sys.executable, *sys.argv, "--model", model, "--cases", case, "--peer-output", output]
            if case in OURS:
                command = [os.environ["LOWBIT"], "quantize", model, output, *OURS[case], "--calibrate"]
                command += [str(args.calibration), "--samples", str(args.samples), "--context", str(CONTEXT)]
            run = measure(command)
            record.write_text(json.dumps([run.cpu_seconds, run.mebibytes]))
        seconds, memory = json.loads(record.read_text())
        return before[0] + seconds, max(before[1], memory)

    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        costs = {case: cost(case, folder) for case in args.cases}
        texts = [args.evaluation.read_bytes().decode(), "\n".join(" ".join(topics[name].split()) for name in sorted(topics))]
        tokens = torch.cat([windows(model, text, args.windows) for text in texts])
        original = list(predict(model, tokens))
        print(f"{'Case':22} {'KL':>8} {'Other KL':>9} {'CPU s':>7} {'MiB':>6}")
        for case, (seconds, memory) in costs.items():
            pairs = zip(original, predict(str(folder / case), tokens), strict=True)
            own, other = torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs]).view(2, -1).mean(-1)
            print(f"{case:22} {own:8.4f} {other:9.4f} {seconds:7.0f} {memory:6.0f}", flush=True)


if __name__ == "__main__":
    main()
