"""Reads the commands of the manual's pages, and compares what they print."""

import math
import re

from harness import ROOT

DECIMAL = r"[-+]?\d+\.\d+(?:e[-+]?\d+)?"
# Times, checksums and ids differ from run to run.
ARBITRARY = r"\d{4}-\d\d-\d\dT[\d:.]+Z|\b[0-9a-f]{12,64}\b"


def blocks(page):
    """Each fenced block of a page, as its language and its text."""
    text = (ROOT / page).read_text()
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(block):
    """Each command of a `console` block, with what the page says it prints."""
    return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)


def shows(promised, printed, tolerance=1e-3):
    """Whether `printed` is `promised`, in which `...` stands for any text.

    Decimals may differ by the relative `tolerance`, or freely if that is None.
    """
    pattern, decimals = "", []
    parts = re.split(rf"(\.\.\.\n?|{ARBITRARY}|{DECIMAL}| +)", promised)
    for text, special in zip(parts[::2], [*parts[1::2], ""], strict=True):
        pattern += re.escape(text)
        if special.startswith("..."):
            pattern += "(?s:.*?)"
        elif special.isspace():
            pattern += " +"
        elif re.fullmatch(ARBITRARY, special):
            pattern += f"(?:{ARBITRARY})"
        elif special:
            pattern += r"([-+]?\d[\d.]*(?:e[-+]?\d+)?)"
            decimals.append(float(special))
    match = re.fullmatch(pattern, printed)
    return match is not None and all(
        tolerance is None or math.isclose(float(got), wanted, rel_tol=tolerance)
        for got, wanted in zip(match.groups(), decimals, strict=True)
    )
