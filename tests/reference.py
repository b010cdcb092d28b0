"""The stored formats in NumPy, written from docs/stream.md. It shares no code with zogx.

Values of the half types are held in float32 arrays.
"""

import numpy as np

F32, F64, U32, U64 = np.float32, np.float64, np.uint32, np.uint64
DISTRIBUTIONS = ("normal", "rademacher", "uniform")
DTYPES = ("float32", "float64", "bfloat16", "float16")
METHODS = {"naive": (0, 1), "forward": (1, 1), "antithetic": (0, 2)}  # baseline, sides
NOISE, LEFT, RIGHT, ROUNDING, STEP = range(5)


def philox(counter, key):
    c = [np.asarray(word, dtype=U64) for word in np.broadcast_arrays(*counter)]
    k0, k1 = key
    low, shift = U64(0xFFFFFFFF), U64(32)
    for _ in range(10):
        p, q = c[0] * U64(0xD2511F53), c[2] * U64(0xCD9E8D57)
        c = [(q >> shift) ^ c[1] ^ U64(k0), q & low, (p >> shift) ^ c[3] ^ U64(k1), p & low]
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return np.stack(c, axis=-1).astype(U32)


def words(seed, purpose, distribution, sample, leaf, first, count):
    calls = np.arange(first // 4, (first + count + 3) // 4 + 1, dtype=np.int64)
    counter = (purpose << 28 | distribution << 24 | calls >> 32, calls % 2**32, sample, leaf)
    return philox(counter, (seed % 2**32, seed >> 32)).ravel()[first % 4 :][:count]


def _two_sum(a, b):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _sum_to_odd(a, b):
    """Rounded so that a second rounding gives what a single one would."""
    total, error = _two_sum(a, b)
    moves = (error != 0) & np.isfinite(error) & (total.view(np.int64) % 2 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def _halves(a):
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def fma(a, b, c):
    """a * b + c, rounded once, in the type of c."""
    dtype = np.asarray(c).dtype
    with np.errstate(all="ignore"):
        a, b, c = (np.atleast_1d(v).astype(F64) for v in np.broadcast_arrays(a, b, c))
        product = a * b
        if dtype == F32:
            return _sum_to_odd(product, c).astype(F32)
        (a1, a2), (b1, b2) = _halves(a), _halves(b)
        error = a2 * b2 - (((product - a1 * b1) - a2 * b1) - a1 * b2)
        high, low = _two_sum(c, product)
        return np.where((error == 0) | ~np.isfinite(high), high, high + _sum_to_odd(low, error))


def constant(text):
    return F32(float.fromhex(text))


def horner(x, *coefficients):
    total = constant(coefficients[0])
    for text in coefficients[1:]:
        total = fma(total, x, constant(text))
    return total


def squared_radius(word):
    mantissa, exponent = np.frexp(((word & U32(0x7FFFFFFF)) | U32(1)).astype(F32))
    m, e = mantissa * F32(2), (exponent - 1).astype(F32)
    p = horner(m, "-1.0083fcp-4", "1.29cfb2p-1", "-1.236e44p+1", "1.3cca56p+2", "-1.c53ba0p+2")
    return fma(p, m, fma(e, constant("-1.62e430p+0"), constant("1.76eb20p+5")))


def turn(word):
    return ((word.astype(U64) * U64(0x4F1BE7) % U64(2**23)) / 2.0**22 - 1).astype(F32)


def normal_pairs(word):
    r = np.sqrt(squared_radius(word)) * np.where(word >> U32(31), F32(-1), F32(1))
    t = turn(word)
    c = horner(t * t, "-1.38de84p-6", "1.02a486p-2", "-1.3bc5a8p+0", "1.ffff20p-1")
    s = horner(t * t, "-1.1bf7f0p-8", "1.455cd2p-4", "-1.4ab276p-1", "1.921f5cp+0")
    return np.stack([r * c, r * (s * t)], axis=-1).ravel()


def noise(count, seed, sample=0, distribution="normal", leaf=0, offset=0, purpose=NOISE):
    per_word = 32 if distribution == "rademacher" else 2
    number = DISTRIBUTIONS.index(distribution)
    w = words(seed, purpose, number, sample, leaf, offset // per_word, count // per_word + 2)
    if distribution == "normal":
        z = normal_pairs(w)
    elif distribution == "uniform":
        z = (w.view("<u2").astype(F32) - F32(32767.5)) * constant("1.bb67aep-15")
    else:
        z = 1 - 2 * np.unpackbits(w.view(np.uint8), bitorder="little").astype(F32)
    return z[offset % per_word :][:count]


def gumbel_tables():
    """Returns the draws and their scores, by the uniform noise's 16 bits."""
    logs = np.log((np.arange(2**16) + 0.5) / 2**16)
    return (-np.log(-logs)).astype(F32), (1 + logs).astype(F32)


def gumbel(count, seed, sample=0, leaf=0, offset=0):
    h = words(seed, NOISE, 2, sample, leaf, offset // 2, count // 2 + 2).view("<u2")
    return [table[h[offset % 2 :][:count]] for table in gumbel_tables()]


def factors(shape, rank, seed, sample=0, distribution="normal", leaf=0):
    return [
        noise(rank * length, seed, sample, distribution, leaf, 0, purpose).reshape(rank, length)
        for purpose, length in zip((LEFT, RIGHT), shape)
    ]


def low_rank_noise(shape, rank, *address, **keywords):
    a, b = factors(shape, rank, *address, **keywords)
    z = np.outer(a[0], b[0])
    for j in range(1, rank):
        z = fma(a[j][:, None], b[j][None, :], z)
    return (z * F32(1 / np.sqrt(rank))).ravel()


def compute_type(dtype):
    return F64 if dtype == "float64" else F32


def rounded(x, dtype):
    """To nearest, ties to even."""
    x = x.astype(compute_type(dtype))
    with np.errstate(all="ignore"):
        if dtype == "float16":
            return x.astype(np.float16).astype(F32)
        if dtype == "bfloat16":
            spacing = 2.0 ** np.maximum(np.frexp(x)[1] - 8, -133)
            return (np.rint(x / spacing) * spacing).astype(F32)
    return x


def rounded_randomly(x, dtype, seed, leaf, offset=0):
    if dtype in ("float32", "float64"):
        return x
    w = words(seed, ROUNDING, 0, 0, leaf, offset // 2, len(x) // 2 + 2)
    random = w.view("<u2")[offset % 2 :][: len(x)].astype(F64)
    size = np.abs(x)
    if dtype == "bfloat16":
        lift, fraction, digits, least = 0, random / 2**16, 8, -133
    else:
        lift = np.where(size < 2.0**-14, F32(2.0**-14), F32(0))
        fraction, digits, least = random // 8 / 2**13, 11, -24
    size = size + lift
    spacing = 2.0 ** np.maximum(np.frexp(size)[1] - digits, least)
    return rounded(np.copysign(np.floor(size / spacing + fraction) * spacing - lift, x), dtype)


def perturb(x, scale, z, dtype):
    kind = compute_type(dtype)
    return rounded(fma(kind(scale), z, x.astype(kind)), dtype)


def weighted_sum(weights, draw, count, dtype):
    """`draw(k)` gives the k-th direction."""
    kind, total = compute_type(dtype), None
    for start in range(0, len(weights), 32):
        block = np.zeros(count, kind)
        for k in range(start, min(start + 32, len(weights))):
            if kind(weights[k]) != 0:
                block = fma(kind(weights[k]), draw(k), block)
        total = block if total is None else total + block
    return total


def accumulate(x, weights, draw, dtype):
    return rounded(x + weighted_sum(weights, draw, len(x), dtype), dtype)


def apply_rule(rule, coefficients, x, gradient, moments):
    """Returns the new values, before they are rounded to a half type, and the new moments."""
    kind = x.dtype.type
    c = [kind(value) for value in coefficients]
    if rule == "adam":
        rest1, rest2 = kind(1 - coefficients[2]), kind(1 - coefficients[3])
        mean = fma(c[2], moments[0], rest1 * gradient)
        square = fma(c[3], moments[1], (rest2 * gradient) * gradient)
        x, direction, moments = x * c[1], mean / fma(np.sqrt(square), c[4], c[5]), [mean, square]
    else:
        direction = fma(c[1], x, gradient) if c[1] else gradient
        if rule == "momentum":
            direction = fma(c[2], moments[0], direction)
            moments = [direction]
    return (fma(-c[0], direction, x) if c[0] else x), moments


def folded(values):
    """The sum of the two halves, again and again, after padding to a power of two."""
    values = np.pad(values, (0, (1 << (len(values) - 1).bit_length()) - len(values)))
    while len(values) > 1:
        values = np.add(*np.split(values, 2))
    return values[0]


def shaped(f, kept, shaping):
    if shaping == "rank":
        below, through = ((test(f[kept], f[:, None])).sum(1) for test in (np.less, np.less_equal))
        return (below + through - 1) / (2 * (kept.sum() - 1)) - 0.5
    excess = np.where(kept, f * 0.5 - (f[kept] * 0.5).min(), 0)
    unit = excess / excess.max()
    centred = np.where(kept, unit - folded(unit) / kept.sum(), 0)
    return centred / np.sqrt(folded(centred * centred) / kept.sum())


def weigh(losses, method, nonfinite, top, shaping):
    """The slopes, the number of directions kept, and the mean, for losses that differ."""
    (baseline, sides), finite = METHODS[method], np.isfinite(losses)
    mean = folded(np.where(finite, losses, 0) / finite.sum())
    f = np.where(finite, losses, losses[finite].max() if nonfinite == "worst" else np.inf)
    points = f[baseline:].reshape(-1, sides)
    kept = np.isfinite(points).all(1) & np.isfinite(f[:baseline]).all()
    order = np.argsort(np.where(kept, points.min(1), np.inf), kind="stable")
    kept[order[top or len(order) :]] = False
    if shaping:
        f = shaped(f, np.concatenate([np.ones(baseline, bool), kept.repeat(sides)]), shaping)
    points = np.where(kept[:, None], f[baseline:].reshape(-1, sides), 0)
    slopes = (
        (points[:, 0] - points[:, 1]) * 0.5 if sides == 2 else points[:, 0] - f[:baseline].sum()
    )
    return np.where(kept, slopes / kept.sum(), 0), kept.sum(), mean


def step_seed(seed, step):
    low, high = words(seed, STEP, 0, 0, 0, 4 * step, 2).tolist()
    return high << 32 | low
