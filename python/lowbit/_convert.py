"""Converting model checkpoints, as the command does."""

import json
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lowbit._arrays import dense_format
from lowbit._library import native, renamed
from lowbit._recipe import encode_options

_DENSE_SCHEMES = ("dense", "bf16", "f16", "f32", "bfloat16", "float16", "float32")


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    scheme: str | None = None,
    *,
    layout: str | None = None,
    group_size: int | None = None,
    scales: str = "minmax",
    skip: str | Sequence[str] = (),
    only: str | Sequence[str] = (),
    rules: str | Sequence[str] | Mapping[str, str] = (),
    device: str = "cpu",
    threads: int = 0,
    force: bool = False,
    dry_run: bool = False,
    stream: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> dict[str, Any]:
    """Quantizes the checkpoint `src` into `dst`, and returns the report that `lowbit quantize --json` prints.

    `src` may be a Hub id, and either may be "s3://BUCKET/PREFIX".
    The options are the command's flags, and a rule is "GLOB=SCHEME" or an item of a dict.
    A scheme of "bf16", "f16" or "f32" dequantizes, and "dense" does so to the model's
    own dtype. `progress(done, total)` gets counts of bytes, on the calling thread. Ctrl-C, or an exception from `progress`,
    stops the work: unless it was complete, `dst` then does not appear, and the next run carries on from the finished shards.
    """
    if scales not in ("minmax", "search"):
        raise ValueError(f"scales is {scales!r}, need 'minmax' or 'search'")
    if group_size is not None and group_size == 0:
        raise ValueError("group_size is 0, need 1 or more")
    if progress is not None and not callable(progress):
        raise TypeError(f"progress is {progress!r}, need a function of (done, total)")
    quantizing = {"Layout": layout, "GroupSize": group_size, "Search": scales == "search", "Skip": listed(skip), "Only": listed(only)}
    quantizing["Rules"] = rule_list(rules)
    options: dict[str, Any] = {"Device": device, "Threads": threads, "Force": force, "DryRun": dry_run, "Stream": stream}
    if scheme not in _DENSE_SCHEMES:
        options |= quantizing | {"Scheme": scheme}
    elif any(quantizing.values()):
        raise ValueError(f"scheme is {scheme!r}, which dequantizes, and takes none of the options for quantizing")
    else:
        options |= {"Dequantize": True, "DType": None if scheme == "dense" else dense_format(scheme, "scheme")}

    def report(done: int, total: int) -> None:
        if progress is not None and total > 0:
            progress(done, total)

    try:
        result: dict[str, Any] = json.loads(native.convert(path_bytes(src, "src"), path_bytes(dst, "dst"), encode_options(options), report))
    except TypeError as error:
        raise renamed(error, **keywords_of(options)) from None
    for message in result["warnings"]:
        warnings.warn(message, stacklevel=2)
    return result


def keywords_of(options: Mapping[str, Any]) -> dict[str, str]:
    """Returns Python's names for Go's: group_size for GroupSize."""
    return {name: re.sub("(?<=.)(?=[A-Z])", "_", name).lower() for name in options}


def listed(patterns: str | Sequence[str]) -> Any:
    return [patterns] if isinstance(patterns, str) else patterns


def rule_list(rules: str | Sequence[str] | Mapping[str, str]) -> Any:
    return [f"{glob}={its}" for glob, its in rules.items()] if isinstance(rules, Mapping) else listed(rules)


def path_bytes(path: str | os.PathLike[str], name: str) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} is of type {type(path).__name__}, need a path")
    return os.fsencode(path)
