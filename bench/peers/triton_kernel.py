"""perturb as one would write it in Triton."""

# Triton reads the annotations itself, and knows only its own.
# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001
import triton
import triton.language as tl


@triton.jit
def perturb(x, out, count, seed, scale, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    value = tl.load(x + at, mask=inside).to(tl.float32) + scale * tl.randn(seed, at)
    tl.store(out + at, value.to(out.dtype.element_ty), mask=inside)
