"""Reads a kernel's machine code, through NVIDIA's disassembler."""

import re
import subprocess
from dataclasses import dataclass

LINE = re.compile(r"^(\.L_x_\d+):|\*/\s+(?:@\S+ )?(\w[^;\n]*);\s*/\* \w+ \*/\s*/\* (\w+) \*/", re.M)


@dataclass
class Instruction:
    text: str
    # The second half of the encoding, which has the scheduler's controls.
    control: int

    def is_a(self, *opcodes):
        return re.split(r"[. ]", self.text)[0] in opcodes

    @property
    def signals(self):
        """The scoreboard that counts down when its result arrives, as a mask."""
        return 1 << (self.control >> 46 & 7) & 0x3F

    @property
    def waits_for(self):
        return self.control >> 52 & 0x3F

    @property
    def bytes(self):
        """What a load brings to each lane."""
        return (
            int(bits[1]) // 8 if (bits := re.search(r"\.(64|128)\b", self.text.split()[0])) else 4
        )


@dataclass
class Kernel:
    registers: int
    # Each thread's local memory, spills included.
    stack_bytes: int
    code: list[Instruction]
    labels: dict[str, int]

    def bursts(self):
        """The loads from global memory, in runs that no wait for a load interrupts."""
        runs, pending = [[]], 0
        for instruction in self.code:
            if instruction.waits_for & pending:
                pending &= ~instruction.waits_for
                runs.append([])
            if instruction.is_a("LDG"):
                pending |= instruction.signals
                runs[-1].append(instruction)
        return [run for run in runs if run]

    def main_loop(self):
        """The smallest loop that has a matrix instruction."""
        loops = []
        for index, instruction in enumerate(self.code):
            if instruction.is_a("BRA") and (label := re.search(r"\.L_x_\d+", instruction.text)):
                loops.append(self.code[self.labels[label[0]] : index])
        return min((loop for loop in loops if any(it.is_a("HMMA") for it in loop)), key=len)


def disassemble(nvdisasm, cubin):
    """Each kernel, by its name."""
    text = subprocess.run(
        [nvdisasm, "-hex", cubin], capture_output=True, text=True, check=True
    ).stdout

    def attribute(kind, name):
        pattern = rf"EIATTR_{kind}\n(?:(?!EIATTR).)*?index@\({name}\)\s.*?\.word\s+(\w+)"
        return int(re.search(pattern, text, re.S)[1], 16)

    kernels = {}
    for section in text.split("\n.text.")[1:]:
        name, code, labels = section[: section.index(":")], [], {}
        for label, instruction, control in LINE.findall(section):
            if label:
                labels[label] = len(code)
            else:
                code.append(Instruction(instruction, int(control, 16)))
        resources = [attribute(kind, name) for kind in ["REGCOUNT", "MIN_STACK_SIZE"]]
        kernels[name] = Kernel(*resources, code, labels)
    return kernels
