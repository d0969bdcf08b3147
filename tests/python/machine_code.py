"""Finds the loops in a GPU's machine code, as nvdisasm prints it."""

import re
from dataclasses import dataclass

LABEL = re.compile(r"^(\.L_\w+):")
INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;")
SOURCE = re.compile(r'^\s*//## File "(?:.*?/)?([^/"]+)"')
BRANCH = re.compile(r"^BRA\b.*?(\.L_\w+)")
REGISTER = re.compile(r"\bR\d+")


@dataclass
class Loop:
    """A stretch of instructions that ends with a branch back to its start."""

    instructions: list[str]
    sources: set[str]  # The names of the files that they come from.

    def count(self, pattern):
        return sum(bool(re.match(pattern, line)) for line in self.instructions)

    def loads_in_flight(self):
        """The most loads from device memory whose results nothing has yet needed."""
        waiting, most = set(), 0
        for line in self.instructions:
            registers = REGISTER.findall(line)
            waiting -= set(registers[1:])
            if line.startswith("LDG"):
                waiting.add(registers[0])
            most = max(most, len(waiting))
        return most


def functions(listing):
    """The lines of each function, by its mangled name."""
    parts = re.split(r"^\s*\.section\s+\.text\.(\w+).*$", listing, flags=re.MULTILINE)
    return dict(zip(parts[1::2], map(str.splitlines, parts[2::2]), strict=True))


def innermost_loops(lines):
    instructions, labels, loops, last_end = [], {}, [], 0
    sources, source = [], ""
    for line in lines:
        if label := LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif place := SOURCE.match(line):
            source = place[1]
        elif instruction := INSTRUCTION.match(line):
            instructions.append(instruction[1])
            sources.append(source)
            branch = BRANCH.match(instruction[1])
            if branch and branch[1] in labels:
                if (start := labels[branch[1]]) >= last_end:
                    loops.append(Loop(instructions[start:], set(sources[start:])))
                last_end = len(instructions)
    return loops
