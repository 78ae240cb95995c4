"""The regular expressions by which a configuration names layers."""

import functools
import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

_SECONDS = 5.0  # of CPU time, for one pattern and all layers
# `re` has no time limit, and only a main thread can set an alarm. This alarm ends the process.
_TRIAL = """
import json, re, signal, sys
seconds, patterns, layers = json.load(sys.stdin)
for i, pattern in enumerate(patterns):
    print(i, flush=True)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    sum(map(bool, map(re.compile(pattern).match, layers)))
"""


def matches(pattern: str, layer: str, file: Path) -> bool:
    return _compiled(pattern, file).match(layer) is not None


@functools.lru_cache(1 << 16)  # a model may have a pattern for each layer, and `re` keeps only 512
def _compiled(pattern: str, file: Path) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r:.80} in {file} is not a valid pattern: {error}") from None


def refuse_slow(patterns: Iterable[str], layers: Iterable[str], file: Path) -> None:
    """Tries in another process the patterns with so many choices that they might never finish."""
    risky = [_compiled(x, file).pattern for x in patterns if _may_be_slow(x)]
    if not risky:
        return
    given = json.dumps([_SECONDS, risky, list(layers)])
    command = [sys.executable, "-I", "-S", "-c", _TRIAL]
    trial = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    if trial.returncode == -signal.SIGPROF:
        pattern = risky[int(trial.stdout.split()[-1])]
        raise ValueError(f"the pattern {pattern!r:.80} in {file} takes too long to match")


def _may_be_slow(pattern: str) -> bool:
    return bool(re.search(r"\)[*+{]", pattern)) or sum(map(pattern.count, "*+?{|")) > 3
