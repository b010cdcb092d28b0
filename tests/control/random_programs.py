"""Seeded random programs over tensors of mixed shapes and dtypes, with views and writes in place.

Their numbers stay small and whole, so that any order of a sum is exact and no comparison tips.
"""

import random
import re

import torch

from tests.control.kernels import NAMES, cases

ROWS = 21
DTYPES = "float32", "float64", "int64", "int32", "uint8", "bool"

# A, B and C are earlier tensors, K is an axis of A but the first, N is a number and T a dtype.
STATEMENTS = cases("""
A + B ;; A - B ;; A * B ;; A * N ;; N - A ;; -A ;; A.abs() ;; A.sign() ;; A // (B.abs() % 4 + 1)
A % -3 ;; A.maximum(B) ;; A.clamp(min=N) ;; A < B ;; A >= N ;; A == B ;; A ^ B ;; ~A
A.logical_and(B) ;; A.long().to(T) ;; A.where(B > C, C) ;; A.masked_fill(B > 0, 1) ;; A.sum(K)
A.amax(K, True) ;; A.any(K) ;; A.argmin(K) ;; A.cumsum(K) ;; A.max(K, True)[1]
A[..., :4].sort(dim=K, stable=True)[1] ;; A.flip(K) ;; A.roll(N, K) ;; A.unsqueeze(K)
A.select(K, -1) ;; A[:, 1:] ;; A[..., None, :].squeeze(-2)[:, ::2] ;; A.transpose(1, K)
A.flatten(1) ;; A.reshape(len(A), -1, 2) ;; A.contiguous() ;; A[:, None].expand(-1, 2, *A.shape[1:])
torch.cat([A, B], K) ;; torch.stack([A, B], -1) ;; F.pad(A[:, None], (1, 2))
A.gather(K, B.long() % A.shape[K]) ;; A.scatter_add(K, B.long() % A.shape[K], A)
table[A.long() % 11 - 5] ;; A[rows(A), B.reshape(len(B), -1)[:, 0].long() % A.shape[1]]
F.one_hot(A.long() % 3, 3) ;; A.flatten(1).float() @ weights[: A[0].numel(), :6]
A.flatten(1).double() @ weights[:17, : A[0].numel()].T.double()
torch.einsum("bi,bi->b", A.float(), B.float()) ;; torch.bmm(A.float(), B.float().mT)
A.copy_(B.long()) ;; A.mul_(B.sign()) ;; A.clamp_(max=N) ;; A.select(K, 0).fill_(1)
A.masked_fill_(B > 1, 0) ;; torch.minimum(A, B.expand_as(A), out=A) ;; A.neg_()
A.scatter_(K, (B.long() % A.shape[K]).narrow(K, 0, 1), 1)
(A.__setitem__(B > 0, A[B > 0] * 0), A)[1]
""")


def _is_tame(x):
    is_small = x.ndim and len(x) == ROWS and 0 < x[0].numel() <= 48 and x.ndim <= 4
    return is_small and x.double().abs().max() < 300 and 7 not in x.shape


def _run(lines, inputs, names):
    scope = {name: x.clone() for name, x in inputs.items()}
    exec("\n".join(lines), {**NAMES, **names}, scope)
    return scope


def program(seed, length=14):
    """Returns a program's text, its inputs, and the names of its tables."""
    choose, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randint(-3, 4, shape, generator=generator)

    n = choose([2, 4, 6, 16, 18])
    shapes = (n,), (n,), (1,), (), choose([(2, n), (n, 2), (3, 3)])
    inputs = {f"x{i}": draw(ROWS, *shape) for i, shape in enumerate(shapes)}
    inputs = {name: x.to(getattr(torch, choose(DTYPES))) for name, x in inputs.items()}
    names = {"table": draw(11), "weights": draw(48, 48).sign().float()}
    lines, scope = [], inputs
    while len(lines) < length:
        a, b, c = (choose([*scope, *list(scope)[-3:]]) for _ in range(3))
        words = {"A": a, "B": b, "C": c, "N": choose([-2, 0, 1, 3]), "T": f"torch.{choose(DTYPES)}"}
        words["K"] = choose(range(1, max(scope[a].ndim, 2)))
        text = re.sub(r"(?<![.\w])[ABCKNT]\b", lambda word: str(words[word[0]]), choose(STATEMENTS))  # noqa: B023
        line = f"x{len(scope)} = {text}"
        if _may_mix_rows(text, scope) or _overlaps(text, scope, a, {b, c}):
            continue
        try:
            after = _run([*lines, line], inputs, names)
        except (RuntimeError, IndexError, TypeError):
            continue
        if all(map(_is_tame, after.values())):
            lines.append(line)
            scope = after
    return "; ".join([*lines, ", ".join(scope)]), inputs, names


def _may_mix_rows(text, scope):
    """Operands are broadcast from their last axis, so the rows only meet if the ranks agree."""
    return len({scope[name].ndim for name in re.findall(r"\bx\d+", text)}) > 1


def _overlaps(text, scope, target, others):
    """torch does not define a write that overlaps its operands, or itself."""
    x = scope[target]
    if not re.search(r"_\(|out=", text):
        return False
    shares = any(scope[y].untyped_storage() is x.untyped_storage() for y in others)
    return shares or 0 in x.stride()
