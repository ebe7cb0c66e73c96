"""Reads the PTX that ptxas leaves in a Triton cubin."""

import re
import struct

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|b?f16(x2)?|f32|f64")


class Unsupported(Exception):
    """The kernel uses something that the stand-in lacks."""


def text_of(cubin):
    (start,), (size, count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<HHH", cubin, 58)
    sections = [struct.unpack_from("<I20xQQ", cubin, start + size * index) for index in range(count)]
    for name, offset, length in sections:
        if cubin.startswith(b".nv_debug_ptx_txt", sections[names][1] + name):
            return cubin[offset : offset + length].replace(b"\0", b"\n").decode()
    raise Unsupported("the cubin holds no PTX: it was built without line information")


class Kernel:
    """One entry point. Each step of ``code`` is a guard, an operation, its flags, its types and its operands."""

    def __init__(self, cubin, name):
        text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", text_of(cubin), flags=re.M)
        found = re.search(rf"\.entry\s+{name}\s*\((.*?)\)(.*?)\{{(.*)", text, flags=re.S)
        self.params = []  # name, bytes, whether it is a pointer
        for each in filter(str.strip, found[1].split(",")):
            bits, label, count = re.search(r"\.[bsuf](\d+)\b.*?(\w+)(?:\[(\d+)\])?\s*$", each, flags=re.S).groups()
            self.params.append((label, int(bits) // 8 * int(count or 1), ".ptr" in each))
        required = re.search(r"\.reqntid\s+(\d+)", found[2])
        self.threads = required and int(required[1])
        self.code, self.labels = [], {}
        for statement in found[3].split(".section")[0].split(";"):
            while lead := re.match(r"\s*(?:[{}]|([$\w]+):(?!:))", statement):
                self.labels[lead[1]] = len(self.code)
                statement = statement[lead.end() :]
            if parts := re.match(r"\s*(?:@(!?\S+)\s+)?([a-z][\w.:]*)\s*(.*)", statement, flags=re.S):
                op, *flags = parts[2].split(".")
                operands = [each.strip() for each in re.findall(r"\s*\{[^}]*\}|[^,]+", parts[3])]
                self.code.append((parts[1], op, flags, [it for it in flags if _TYPE.fullmatch(it)], operands))
