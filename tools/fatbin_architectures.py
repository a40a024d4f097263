"""Prints the GPU architectures that a library has machine code for, as in `sm_80 sm_90`."""

import re
import struct
import sys
from pathlib import Path

# A fat binary begins with a magic number, version 1, a header size of 16, and then its size.
FAT_BINARY = re.compile(rb"\x50\xed\x55\xba\x01\x00\x10\x00(.{8})", re.DOTALL)
# Each entry begins with its kind, the sizes of its header and its code, and its architecture.
ENTRY = struct.Struct("<H2xIQ12xI")
MACHINE_CODE = 2

library = Path(sys.argv[1]).read_bytes()
found = set()
for header in FAT_BINARY.finditer(library):
    offset = header.end()
    while offset < header.end() + int.from_bytes(header[1], "little"):
        kind, header_bytes, code_bytes, architecture = ENTRY.unpack_from(library, offset)
        if kind == MACHINE_CODE:
            found.add(architecture)
        offset += header_bytes + code_bytes
print(*(f"sm_{architecture}" for architecture in sorted(found)))
