"""Known answers for single instructions, worked out from PTX's definitions, not taken on a GPU."""

import re

import numpy as np
import pytest

from tests.native import test_ptx
from tests.native.ptx.device import Device
from tests.native.test_ptx_checks import build_kernel

pytestmark = test_ptx.pytestmark

# The answer is in the last that each sets of the registers h (16 bits), r (32), d (64) and p.
ANSWERS = {
    "prmt.b32 r, 0x33221100, 0x87665544, 0xf740": 0xFF874400,
    "lop3.b32 r, 0xf0, 0xcc, 0xaa, 0x6a": 0x6A,
    "shf.l.wrap.b32 r, 0x80000000, 1, 33": 3,
    "shf.r.clamp.b32 r, 5, 9, 40": 9,
    "shf.r.wrap.b32 r, 0x10, 1, 4": 0x10000001,
    "shl.b32 r, 1, 32": 0,
    "shr.s32 r, -8, 70": 0xFFFFFFFF,
    "shr.u16 h, 0x8000, 15": 1,
    "bfe.u32 r, 0xabcd, 4, 8": 0xBC,
    "bfe.s32 r, 0xabcd, 4, 8": 0xFFFFFFBC,
    "bfe.s64 d, 0x8000000000000000, 60, 8": 2**64 - 8,
    "bfi.b32 r, 0x1ff, 0xa000000b, 4, 8": 0xA0000FFB,
    "mul.hi.u32 r, -1, -1": 0xFFFFFFFE,
    "mul.hi.s64 d, -1, 5": 2**64 - 1,
    "mul.wide.s16 r, -2, 3": 0xFFFFFFFA,
    "mad.wide.u32 d, -1, 2, 3": 2**33 + 1,
    "mad.hi.u32 r, 0x80000000, 4, 1": 3,
    "add.cc.u32 r, -1, 1; addc.u32 r, 5, 6": 12,
    "add.cc.u32 r, -1, 1; addc.cc.u32 r, -1, 0; addc.u32 r, r, 0": 1,
    "add.cc.u32 r, -1, 1; add.cc.u32 r, 1, 1; addc.u32 r, r, 0": 2,
    "sub.cc.u32 r, 0, 1; subc.u32 r, 5, 2": 2,
    "sub.cc.u32 r, 0, 1; subc.cc.u32 r, 0, -1; subc.u32 r, r, 0": 0xFFFFFFFF,
    "mad.lo.cc.u32 r, -1, 3, 4; madc.hi.u32 r, -1, 3, r": 4,
    "add.cc.u32 r, -1, 1; madc.lo.cc.u32 r, -1, 1, 0; madc.hi.cc.u32 r, -1, 2, r": 2,
    "div.s32 r, 0x80000000, -1": 0x80000000,
    "rem.s32 r, -7, 2": 0xFFFFFFFF,
    "abs.s32 r, -7": 7,
    "min.u32 r, -1, 3": 3,
    "max.s32 r, -1, 3": 3,
    "clz.b32 r, 0": 32,
    "clz.b64 r, 0x100": 55,
    "popc.b64 r, -2": 63,
    "brev.b32 r, 6": 0x60000000,
    "bfind.u32 r, 6": 2,
    "bfind.shiftamt.u32 r, 6": 29,
    "min.f32 r, 0f7fc00000, 0f3f800000": 0x3F800000,
    "max.f32 r, 0f3f800000, 0f7fc00000": 0x3F800000,
    "max.NaN.f32 r, 0f3f800000, 0f7fc00000": 0x7FFFFFFF,
    "min.f32 r, 0f00000000, 0f80000000": 0x80000000,
    "max.f64 d, 0d8000000000000000, 0d0000000000000000": 0,
    "abs.f32 r, 0fbf800000": 0x3F800000,
    "copysign.f32 r, 0fbf800000, 0f40000000": 0xC0000000,
    "sub.rn.f32 r, 0f7f800000, 0f7f800000": 0x7FFFFFFF,
    "mul.rn.ftz.f32 r, 0f80000001, 0f7f000000": 0x80000000,
    "add.rn.sat.f32 r, 0f3f800000, 0f3f800000": 0x3F800000,
    "add.rz.f32 r, 0f3f800000, 0fb0000000": 0x3F7FFFFF,
    "mul.rz.f32 r, 0f40400000, 0f3eaaaaad": 0x3F800001,
    "mul.rm.f32 r, 0f00000000, 0f3f800000": 0,
    "fma.rm.f32 r, 0f3f800001, 0fbf800001, 0f00000000": 0xBF800003,
    "fma.rz.f32 r, 0f7f000000, 0f7f000000, 0f00000000": 0x7F7FFFFF,
    "fma.rp.f32 r, 0f00000001, 0f00000001, 0f3f800000": 0x3F800001,
    "fma.rp.f32 r, 0f3f800000, 0f3f800000, 0f00000000; add.rn.f32 r, r, 0f00000001": 0x3F800000,
    "ex2.approx.f32 r, 0fc3150000": 1,
    "ex2.approx.ftz.f32 r, 0fc3150000": 0,
    "ex2.approx.ftz.f32 r, 0f3f000000": 0x3FB504F3,
    "lg2.approx.f32 r, 0f3e000000": 0xC0400000,
    "div.approx.f32 r, 0f40400000, 0f40000000": 0x3FC00000,
    "div.approx.ftz.f32 r, 0f00800000, 0f40000000": 0,
    "rcp.approx.ftz.f32 r, 0f80000001": 0xFF800000,
    "rcp.approx.ftz.f64 d, 0d40080000ffffffff": 0x3FD5555500000000,
    "rsqrt.approx.ftz.f64 d, 0d40000000ffffffff": 0x3FE6A09E00000000,
    "rcp.rn.f32 r, 0f40400000": 0x3EAAAAAB,
    "rsqrt.approx.f32 r, 0f40000000": 0x3F3504F3,
    "rsqrt.approx.ftz.f32 r, 0f00000001": 0x7F800000,
    "setp.ne.f32 p, 0f7fc00000, 0f00000000": 0,
    "setp.geu.f32 p, 0f7fc00000, 0f00000000": 1,
    "setp.ltu.f32 p, 0f00000000, 0f00000000": 0,
    "setp.hi.u32 p, -1, 0": 1,
    "setp.eq.s32 q, 0, 0; setp.lt.and.s32 p, -1, 0, !q": 0,
    "setp.eq.s32 q, 0, 1; setp.gt.or.s32 q|p, -1, 0, q": 1,
    "testp.finite.f32 p, 0f7f800000": 0,
    "testp.subnormal.f32 p, 0f00000001": 1,
    "cvt.s32.s8 r, 0x80": 0xFFFFFF80,
    "cvt.sat.u8.s32 r, 300": 255,
    "cvt.rni.s32.f32 r, 0f40200000": 2,
    "cvt.rmi.s32.f32 r, 0fbf000000": 0xFFFFFFFF,
    "cvt.rzi.u32.f32 r, 0fbf800000": 0,
    "cvt.rzi.s64.f32 d, 0f7f000000": 2**63 - 1,
    "cvt.rzi.s32.f32 r, 0f7fc00000": 0,
    "cvt.rpi.f32.f32 r, 0f3f000000": 0x3F800000,
    "cvt.rz.f32.u32 r, 0xffffffff": 0x4F7FFFFF,
    "cvt.rn.f32.u64 r, -1": 0x5F800000,
    "cvt.rp.f32.f64 r, 0d0000000000000001": 1,
    "cvt.rn.f16.f32 h, 0f477ff000": 0x7C00,
    "cvt.rz.f16.f32 h, 0f7f000000": 0x7BFF,
    "cvt.rn.f16.f64 h, 0d3ff0020000000001": 0x3C01,
    "cvt.rn.bf16.f32 h, 0fffc00000": 0x7FFF,
    "cvt.rn.bf16x2.f32 r, 0f3f808000, 0f3f818000": 0x3F803F82,
    "cvt.rn.f16x2.f32 r, 0f3f800000, 0f33800000": 0x3C000001,
    "mov.b16 h, 1; cvt.f32.f16 r, h": 0x33800000,
    "mov.b16 h, 0xc040; cvt.rzi.s32.bf16 r, h": 0xFFFFFFFD,
    "mov.b32 r, 0x12345678; mov.b32 {_, h}, r": 0x1234,
    "{ .reg .b16 a, b; mov.b16 a, 1; mov.b16 b, 2; mov.b64 d, {a, a, a, b}; }": 0x2000100010001,
    "st.global.cg.u8 [%0], 0x80; ld.global.L1::evict_last.L2::128B.s8 r, [%0]": 0xFFFFFF80,
    "mov.b32 r, 1; T: .branchtargets A, B; brx.idx r, T; A: add.s32 r, r, 2; B: add.s32 r, r, 4": 5,
}
STORES = {
    "h": "st.global.b16 [%0], h;",
    "r": "st.global.b32 [%0], r;",
    "d": "st.global.b64 [%0], d;",
    "p": "selp.b32 r, 1, 0, p; st.global.b32 [%0], r;",
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    body, registers = "", ".reg .b16 h; .reg .b32 r; .reg .b64 d; .reg .pred p, q;"
    for i, code in enumerate(ANSWERS):
        result = re.findall(r"\.\w+ (?:q\||\{_, )?([hrdp])\b", code)[-1]
        code += "" if code.endswith("}") else ";"
        body += f'asm volatile("{{ {registers} {code} {STORES[result]} }}" :: "l"(x + {2 * i}));\n'
    results = np.zeros(len(ANSWERS), np.uint64)
    assert Device(build_kernel(tmp_path_factory.mktemp("ptx"), body)).call("run", results) is None
    return dict(zip(ANSWERS, results.tolist()))


@pytest.mark.parametrize("code", ANSWERS)
def test_an_instruction_gives_its_known_answer(answers, code):
    assert hex(answers[code]) == hex(ANSWERS[code])
