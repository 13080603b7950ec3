"""The single instructions that Triton has no word for. Its interpreter cannot run them, and gets their meaning."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Loads are wide only where the compiler is told that addresses are aligned."""
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(TYPE)), ALIGNMENT)


@triton.jit
def dot2(pairs: tl.tensor, levels: tl.tensor, total: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """`total` plus two signed 16-bit numbers times the lower (0) or upper (1) two unsigned bytes of `levels`."""
    if INTERPRETED:
        two = levels >> (16 * HALF)
        return total + ((pairs << 16) >> 16) * (two & 255) + (pairs >> 16) * ((two >> 8) & 255)
    else:
        CODE: tl.constexpr = "dp2a.hi.s32.u32 $0, $1, $2, $3;" if HALF else "dp2a.lo.s32.u32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [pairs, levels, total], tl.int32, True, 1)


@triton.jit
def low_halves(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The lower 16 bits of each, in one word."""
    if INTERPRETED:
        return (first & 0xFFFF) | (second << 16)
    else:
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", [first, second], tl.int32, True, 1)


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """From sm_90 on: start reading `size` bytes into the L2 cache. Both are multiples of 16."""
    if not INTERPRETED:
        CODE: tl.constexpr = (
            "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
            " @first cp.async.bulk.prefetch.L2.global [$1], $2; }"
        )
        tl.inline_asm_elementwise(CODE, "=&r,l,r", [start.to(tl.int64), size], tl.int32, False, 1)


@triton.jit
def let_next_start() -> None:
    """From sm_90 on, the next kernel may start and run as far as its own `await_previous`."""
    if not INTERPRETED:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def await_previous() -> None:
    if not INTERPRETED:
        tl.extra.cuda.gdc_wait()
