"""Runs PTX with numpy, with one array element for each thread of the grid."""

import numpy as np

from standin.ptx import Unsupported

U64 = np.uint64
_MEETINGS = {"bar": None, "barrier": None, "shfl": 32, "redux": 32, "vote": 32, "ldmatrix": 32, "stmatrix": 32}
_IGNORED = {"bar", "barrier", "membar", "fence", "griddepcontrol", "createpolicy", "prefetch"}
_COMPARE = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_COMPARE |= {"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_ROUND = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_PLAIN = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs}
_PLAIN |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "rem": np.fmod}
_PLAIN |= {"ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}
_PLAIN |= {"rcp": np.reciprocal, "rsqrt": lambda a: 1 / np.sqrt(a), "copysign": lambda a, b: np.copysign(b, a)}
_PLAIN |= {"min": np.fmin, "max": np.fmax, "popc": lambda a: np.bitwise_count(a), "exch": lambda a, b: b}


class Fault(Exception):
    """The kernel did something that a GPU would refuse."""


def run(kernel, grid, block, shared, params, memory, base):
    if kernel.threads not in (None, block[0]) or tuple(block[1:]) != (1, 1):
        raise Fault(f"launched with {block} threads, and built for {kernel.threads}")
    with np.errstate(all="ignore"):
        _Run(kernel, grid, block[0], shared, params, memory, base).finish()


def _bits(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("bsuf"))


def _decode(raw, kind):
    if kind == "pred":
        return raw != 0
    if kind == "bf16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    size = _bits(kind) // 8
    return raw.astype(f"u{size}").view({"s": "i", "f": "f"}.get(kind[0], "u") + str(size))


def _encode(value, kind):
    """Signed values are kept sign-extended, since a narrow load may fill a wider register."""
    if kind == "bf16":
        word = value.astype(np.float32).view(np.uint32)
        return np.where(np.isnan(value), 0x7FFF, (word + 0x7FFF + ((word >> 16) & 1)) >> 16).astype(U64)
    if kind == "pred":
        return value.astype(bool).astype(U64)
    size = _bits(kind) // 8
    if kind[0] == "f":
        return value.astype(f"f{size}").view(f"u{size}").astype(U64)
    return value.astype(f"{'i' if kind[0] == 's' else 'u'}{size}").astype(U64)


def _listed(operand):
    return [each.strip() for each in operand.strip("{} ").split(",")]


class _Run:
    def __init__(self, kernel, grid, threads, shared, params, memory, base):
        self.kernel, self.threads, self.shared_size, self.memory, self.base = kernel, threads, shared, memory, base
        self.params = {name: value for (name, _, _), value in zip(kernel.params, params, strict=True)}
        blocks = grid[0] * grid[1] * grid[2]
        self.lane = np.arange(blocks * threads)
        self.block, tid = np.divmod(self.lane, threads)
        self.stride = -(-shared // 16) * 16
        self.shared = np.zeros(blocks * self.stride + 16, np.uint8)
        known = {"%tid.x": tid, "%laneid": tid % 32, "%ntid.x": threads, "global_smem": 0}
        known |= {"%ctaid.x": self.block % grid[0], "%ctaid.y": self.block // grid[0] % grid[1]}
        known |= {"%ctaid.z": self.block // (grid[0] * grid[1])}
        known |= {f"%nctaid.{axis}": size for axis, size in zip("xyz", grid, strict=True)}
        self.registers = {name: self.spread(value) for name, value in known.items()}

    def spread(self, value):
        return np.broadcast_to(np.asarray(value).astype(U64), self.lane.shape)

    def raw(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if operand[0] == "!":
            return self.raw(operand[1:]) ^ U64(1)
        if operand[:2].lower() in ("0f", "0d"):
            return self.spread(U64(int(operand[2:], 16)))
        if operand[0] in "-0123456789":
            return self.spread(U64(int(operand.rstrip("U"), 0) % 2**64))
        if "+" in operand:
            return sum(self.raw(each.strip()) for each in operand.split("+"))
        return self.spread(0)

    def get(self, operand, kind):
        return _decode(self.raw(operand), kind)

    def put(self, name, raw):
        self.registers[name] = raw if self.everyone else np.where(self.mask, raw, self.raw(name))

    def finish(self):
        """The threads that are furthest behind go first, unless they have to wait for others."""
        code = self.kernel.code
        at = np.zeros(len(self.lane), int)
        for _ in range(100_000):
            if (at == len(code)).all():
                return
            # The earliest block leads, since later ones may spin until it has written something.
            leaders = at.reshape(-1, self.threads)[np.argmax(at < len(code)) // self.threads]
            for place in sorted(set(leaders.tolist()) - {len(code)}):
                here = at == place
                guard, op, flags, kinds, operands = code[place]
                if op in _MEETINGS:
                    size = 32 if "warp" in flags else _MEETINGS[op] or self.threads
                    here &= np.repeat((here | (at == len(code))).reshape(-1, size).all(1), size)
                if here.any():
                    break
            else:
                raise Fault("threads wait for each other for ever")
            self.mask = here & self.get(guard, "pred") if guard else here
            at[here] += 1
            if op in ("bra", "ret", "exit"):
                at[self.mask] = self.kernel.labels[operands[0]] if op == "bra" else len(code)
            elif op not in _IGNORED and self.mask.any():
                self.everyone = self.mask.all()
                getattr(self, f"op_{op}", self.arithmetic)(op, flags, kinds, *operands)
        raise Fault("the kernel does not end")

    def locate(self, flags, operand, size, count=1, mask=None):
        """An array of words of this size, and each active thread's index in it."""
        mask = self.mask if mask is None else mask
        address = self.raw(operand.strip("[] "))[mask].astype(np.int64)
        if any(flag.startswith("shared") for flag in flags):
            address &= 0xFFFFFFFF
            space, limit, start = self.shared, self.shared_size, self.block[mask] * self.stride
        elif "local" in flags or "const" in flags:
            raise Unsupported("local and constant memory")
        else:
            space, limit, start, address = self.memory, len(self.memory), 0, address - self.base
        if (address < 0).any() or (address + size * count > limit).any():
            raise Fault(f"illegal address in {'.'.join(flags)}")
        if (address % (size * count)).any():
            raise Fault("misaligned address")
        return space.view(f"u{size}"), (start + address) // size

    def op_ld(self, op, flags, kinds, targets, source, *hints):
        kind, targets = kinds[0], _listed(targets)
        size = _bits(kind) // 8
        if any(flag.startswith("param") for flag in flags):
            name, _, offset = source.strip("[] ").partition("+")
            values = [self.spread(U64(int.from_bytes(self.params[name][int(offset or 0) :][:size], "little")))]
        else:
            words, index = self.locate(flags, source, size, len(targets))
            values = [np.zeros(len(self.lane), U64) for _ in targets]
            for step, value in enumerate(values):
                value[self.mask] = words[index + step]
        for target, value in zip(targets, values, strict=True):
            self.put(target, _encode(_decode(value, kind), kind) if kind[0] == "s" else value)

    def op_st(self, op, flags, kinds, target, sources, *hints):
        if not any(flag.startswith("param") for flag in flags):
            words, index = self.locate(flags, target, _bits(kinds[0]) // 8, len(_listed(sources)))
            for step, source in enumerate(_listed(sources)):
                words[index + step] = self.raw(source)[self.mask]

    def op_atom(self, op, flags, kinds, targets, place, sources, *more):
        kind, combine = kinds[0], next((_PLAIN[it] for it in flags if it in _PLAIN), None)
        if combine is None or kind.endswith("x2"):
            raise Unsupported(".".join([op, *flags]))
        words, index = self.locate(flags, place, _bits(kind) // 8, len(_listed(sources)))
        for step, (target, source) in enumerate(zip(_listed(targets), _listed(sources), strict=True)):
            before, given = np.zeros(len(self.lane), U64), self.get(source, kind)
            for lane, i in zip(self.lane[self.mask], index + step, strict=True):
                before[lane] = words[i]
                words[i : i + 1] = _encode(combine(_decode(words[i : i + 1], kind), given[lane : lane + 1]), kind)
            self.put(target, before)

    def op_red(self, op, flags, kinds, place, sources, *more):
        self.op_atom(op, flags, kinds, ",".join("_" for _ in _listed(sources)), place, sources)

    def op_ldmatrix(self, op, flags, kinds, first, second):
        """Eight threads give the rows of each 8 x 8 matrix, and every thread holds two of its elements."""
        names, place = (_listed(first), second) if op == "ldmatrix" else (_listed(second), first)
        within, rows = self.lane % 32, np.zeros(len(self.lane), int)
        givers = self.mask & (within < 8 * len(names))
        words, rows[givers] = self.locate(flags, place, 2, 8, givers)
        for number, name in enumerate(names):
            cells = [(within // 4, within % 4 * 2 + half)[:: -1 if "trans" in flags else 1] for half in (0, 1)]
            low, high = (rows[self.lane - within + 8 * number + row] + column for row, column in cells)
            if op == "ldmatrix":
                self.put(name, words[low].astype(U64) | words[high].astype(U64) << U64(16))
            else:
                value = self.raw(name)[self.mask]
                words[low[self.mask]], words[high[self.mask]] = value, value >> U64(16)

    op_stmatrix = op_ldmatrix

    def op_mov(self, op, flags, kinds, target, source):
        targets, sources = _listed(target), _listed(source)
        given, wanted = (_bits(kinds[0]) // len(each) for each in (sources, targets))
        whole = sum((self.raw(each) & U64(2**given - 1)) << U64(given * i) for i, each in enumerate(sources))
        for i, each in enumerate(targets):
            self.put(each, whole >> U64(wanted * i) & U64(2**wanted - 1))

    op_cvta = op_mov

    def op_cvt(self, op, flags, kinds, target, *sources):
        if len(kinds) != 2:
            raise Unsupported(".".join([op, *flags]))
        to, source_kind = kinds
        if to.endswith("x2"):
            high, low = (_encode(self.get(each, source_kind), to[:-2]) for each in sources)
            self.put(target, high << U64(16) | low)
            return
        value = self.get(sources[0], source_kind)
        value = next((_ROUND[it](value) for it in flags if it in _ROUND), value)
        if "sat" in flags and to[0] == "f":
            value = np.clip(np.nan_to_num(value), 0, 1)
        if to[0] in "su" and value.dtype.kind == "f":
            limits = np.iinfo(f"{'i' if to[0] == 's' else 'u'}{_bits(to) // 8}")
            value = np.clip(np.nan_to_num(value.astype(np.longdouble)), limits.min, limits.max)
        self.put(target, _encode(value, to))

    def op_setp(self, op, flags, kinds, target, a, b):
        a, b, test = self.get(a, kinds[0]), self.get(b, kinds[0]), flags[0]
        unordered = (a != a) | (b != b)
        if test in ("nan", "num"):
            result = unordered == (test == "nan")
        else:
            result = np.where(unordered, test.endswith("u"), _COMPARE[test[:2]](a, b))
        self.put(target, result.astype(U64))

    def op_selp(self, op, flags, kinds, target, a, b, choice):
        self.put(target, np.where(self.get(choice, "pred"), self.raw(a), self.raw(b)))

    def op_shfl(self, op, flags, kinds, target, value, step, bounds, members):
        within, step = self.lane % 32, self.get(step, "s32") % 32
        other = {"bfly": within ^ step, "up": within - step, "down": within + step, "idx": step}[flags[1]]
        other = np.where((other < 0) | (other > 31), within, other)
        self.put(target.partition("|")[0], self.raw(value)[self.lane - within + other])

    def op_redux(self, op, flags, kinds, target, value, members):
        total = _PLAIN[flags[1]].reduce(self.get(value, kinds[0]).reshape(-1, 32), axis=1)
        self.put(target, _encode(np.repeat(total, 32), kinds[0]))

    def op_prmt(self, op, flags, kinds, target, a, b, choice):
        pool, result = self.raw(b) << U64(32) | self.raw(a) & U64(0xFFFFFFFF), 0
        for i in range(4):
            nibble = self.raw(choice) >> U64(4 * i)
            byte = pool >> (nibble & U64(7)) * U64(8) & U64(255)
            result = result | np.where(nibble & U64(8), (byte >> U64(7)) * U64(255), byte) << U64(8 * i)
        self.put(target, result)

    def op_call(self, op, flags, kinds, *operands):
        raise Fault("device-side assert") if "__assertfail" in operands else Unsupported(f"call {operands}")

    def arithmetic(self, op, flags, kinds, target=None, *sources):
        if not kinds or target[0] == "{":
            raise Unsupported(".".join([op, *flags]))
        kind, raws = kinds[-1], [self.raw(each) for each in sources]
        if kind.endswith("x2"):
            low, high = (self.compute(op, flags, kind[:-2], [it >> U64(n) for it in raws]) for n in (0, 16))
            self.put(target, high << U64(16) | low)
        else:
            self.put(target, self.compute(op, flags, kind, raws))

    def compute(self, op, flags, kind, raws):
        values, width = [_decode(each, kind) for each in raws], _bits(kind)
        if op in ("mul", "mad") and ("wide" in flags or "hi" in flags):
            wide = object if width == 64 else np.int64
            product = values[0].astype(wide) * values[1].astype(wide)
            result = (product >> width) % 2**width if "hi" in flags else product
            return result.astype(U64) + (raws[2] if op == "mad" else U64(0))
        if op in ("fma", "mad") and "f" in kind:
            a, b, c = (each.astype(np.longdouble if width == 64 else np.float64) for each in values)
            exact = a * b + c
            result = exact.astype(values[0].dtype)
            if "rm" in flags:
                result = np.where(result > exact, np.nextafter(result, -np.inf), result)
        elif op == "mad":
            result = values[0] * values[1] + values[2]
        elif op == "div":
            a, b = values
            result = a / b if "f" in kind else (a - np.fmod(a, b)) // b
        elif op in ("shl", "shr"):
            count = np.minimum(_decode(raws[1], "u32"), width).astype(values[0].dtype)
            result = values[0] << count if op == "shl" else values[0] >> count
        elif op == "shf":
            pair, count = raws[1] << U64(32) | raws[0] & U64(0xFFFFFFFF), raws[2] & U64(31)
            result = pair << count >> U64(32) if "l" in flags else pair >> count
        elif op == "bfe":
            start, length = ((each & U64(255)).astype(values[0].dtype) for each in raws[1:])
            length = np.minimum(length, width - start)
            result = values[0] << (width - start - length) >> (width - length)
        elif op == "bfi":
            start, length = (each & U64(255) for each in raws[2:])
            field = ((U64(1) << length) - U64(1)) << start
            result = raws[1] & ~field | raws[0] << start & field
        elif op in ("min", "max") and "NaN" in flags:
            result = (np.minimum if op == "min" else np.maximum)(*values)
        elif op in _PLAIN and "cc" not in flags:
            result = _PLAIN[op](*values)
        else:
            raise Unsupported(".".join([op, *flags]))
        return _encode(np.clip(result, 0, 1) if "sat" in flags else result, kind)
