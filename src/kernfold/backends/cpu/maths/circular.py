"""The circular functions and their inverses."""

import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from kernfold.backends.cpu.maths.coefficients import ASIN, ATAN, COSINE, HALF_PI, SHORT_HALF_PI, SINE, TURN_DIGITS
from kernfold.backends.cpu.maths.common import floor, has_sign_bit, out_of_line, polynomial, power_of_two, sqrt
from kernfold.backends.portable import copysign, round_to_even
from kernfold.formula.dtypes import (
    EXPONENT_BIAS,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    ITEMSIZE,
    MANTISSA_BITS,
    SAME_WIDTH_INT,
)
from kernfold.schedule.ir import Cell, Value

# Up to here, three or four pieces of pi reduce an angle.
_MODERATE_ANGLE: Final = {FLOAT32: 2.0**17, FLOAT64: 2.0**25}
_DIGIT: Final = 2.0**24
_WINDOW: Final = 9


class Angle(NamedTuple):
    """A number of quarter turns, of which the two lowest bits count, and the sine and cosine of what is left."""

    quadrant: Value
    sine: Value
    cosine: Value

    def _is_even(self) -> Value:
        return (self.quadrant & 1).equals(0)

    def _negated(self, value: Value, quadrant: Value) -> Value:
        """`value`, with the sign changed in the lower half of the circle."""
        sign_bit = 8 * ITEMSIZE[value.dtype] - 1
        flip = (quadrant << (sign_bit - 1)) & -(1 << sign_bit)
        return (value.bits_as(quadrant.dtype) ^ flip).bits_as(value.dtype)

    def sin(self) -> Value:
        return self._negated(self._is_even().where(self.sine, self.cosine), self.quadrant)

    def cos(self) -> Value:
        return self._negated(self._is_even().where(self.cosine, self.sine), self.quadrant + 1)

    def tan(self) -> Value:
        is_even = self._is_even()
        return is_even.where(self.sine, -self.cosine) / is_even.where(self.cosine, self.sine)


def _angle(quadrant: Value, rest: Value) -> Angle:
    square = rest * rest
    sine, cosine = (polynomial(square, (1, *fit[rest.dtype])) for fit in (SINE, COSINE))
    return Angle(quadrant, rest * sine, cosine)


def _nearest_whole(x: Value, scale: float) -> tuple[Value, Value]:
    """The whole number nearest to `x * scale`: as an integer whose lowest bits are right, and as a float."""
    rounder = 1.5 * 2.0 ** MANTISSA_BITS[x.dtype]
    rounded = x.fma(scale, rounder)
    return rounded.bits_as(SAME_WIDTH_INT[x.dtype]), rounded - rounder


def _digit_window(first: Value) -> list[Value]:
    """The digits of 1 / (2 pi) from number `first` on, for each lane. Number 2 is the first after the point."""
    digits = [first.builder.const(digit, FLOAT64) for digit in (0, 0, *TURN_DIGITS)]
    for stride in (32, 16, 8, 4, 2, 1):
        stays = (first & stride).equals(0)
        moved = [stays.where(near, far) for near, far in zip(digits, digits[stride:], strict=False)]
        digits = (moved + digits[len(moved) :])[: _WINDOW + stride - 1]
    return digits


def _reduce_exactly(x: Value) -> tuple[Value, Value]:
    """The quadrant and the remainder of a float64 above 32 in size.

    x / (2 pi) is multiplied out exactly in base 2^24, but for the digits that only add whole turns (Payne and Hanek).
    """
    exponent = (abs(x).bits_as(INT64) >> 52).cast(INT32).cast(FLOAT64) - EXPONENT_BIAS[FLOAT64]
    first = floor((exponent - 4).at_least(0) / 24)
    whole = x * power_of_two((first - 2) * -24)
    limbs = []
    for _ in range(3):
        higher = floor(whole * (1 / _DIGIT))
        limbs.append(higher.fma(-_DIGIT, whole))
        whole = higher
    limbs.append(whole)

    window = _digit_window(first.cast(INT32))
    fraction: list[Value] = []
    carry = x.builder.const(0, FLOAT64)
    for place in reversed(range(_WINDOW)):
        column = carry
        for limb, digit in zip(limbs, window[place:], strict=False):
            column = limb.fma(digit, column)
        carry = floor(column * (1 / _DIGIT))
        fraction.insert(0, carry.fma(-_DIGIT, column))

    quadrant, quarters = _nearest_whole(fraction[0], 4 / _DIGIT)
    fraction[0] = quarters.fma(-_DIGIT / 4, fraction[0])
    high, middle, low = (fraction[at].fma(_DIGIT, fraction[at + 1]) for at in (0, 2, 4))
    # Where the first sum cancels, it is exact.
    turns = low.fma(_DIGIT**-4, middle.fma(_DIGIT**-2, high))
    return quadrant, turns.fma(4 * HALF_PI[FLOAT64][0], turns * (4 * HALF_PI[FLOAT64][1])) * _DIGIT**-2


def _reduce(
    x: Value, pieces: Sequence[float], reduce_far: Callable[[Value], tuple[Value, Value]]
) -> tuple[Value, Value]:
    """The quadrant and the remainder: from pieces of pi / 2 where they suffice, and else from `reduce_far`."""
    is_far = abs(x) > _MODERATE_ANGLE[x.dtype]
    quadrant, quarters = _nearest_whole(x, 2 / math.pi)
    rest = x
    for piece in pieces:
        rest = quarters.fma(-piece, rest)
    quadrant_cell, rest_cell = Cell(quadrant), Cell(rest)
    with x.builder.when(is_far):
        far_quadrant, far_rest = reduce_far(x.cast(FLOAT64))
        quadrant_cell.set(is_far.where(far_quadrant.cast(quadrant.dtype), quadrant))
        rest_cell.set(is_far.where(far_rest.cast(x.dtype), rest))
    return quadrant_cell.get(), rest_cell.get()


def _packed_remainder(x: Value) -> Value:
    """The remainder times 2^(128 quadrant), since a subroutine has one result."""
    quadrant, rest = _reduce(x, SHORT_HALF_PI, _reduce_exactly)
    return rest * (((quadrant & 3) * 128 + EXPONENT_BIAS[FLOAT64]) << 52).bits_as(FLOAT64)


def _reduce_out_of_line(x: Value) -> tuple[Value, Value]:
    packed = out_of_line(_packed_remainder, x)
    # No remainder of a large angle is below 2^-64, so the exponent tells the quadrant.
    quadrant = (abs(packed).bits_as(INT64) - ((EXPONENT_BIAS[FLOAT64] - 100) << 52)) >> 59
    return quadrant, packed * ((quadrant * -128 + EXPONENT_BIAS[FLOAT64]) << 52).bits_as(FLOAT64)


def radians(x: Value, has_fma: bool) -> Angle:
    # Without fused products, the pieces must be short and the arithmetic wide.
    wide, pieces = (x, HALF_PI[x.dtype]) if has_fma else (x.cast(FLOAT64), SHORT_HALF_PI)
    quadrant, rest = _reduce(wide, pieces, _reduce_out_of_line)
    return _angle(quadrant.cast(SAME_WIDTH_INT[x.dtype]), rest.cast(x.dtype))


def half_turns(x: Value) -> Angle:
    within_a_turn = round_to_even(x * 0.5).fma(-2, x)
    quadrant, quarters = _nearest_whole(within_a_turn, 2)
    return _angle(quadrant, quarters.fma(-0.5, within_a_turn) * math.pi)


def of_angle(measure: Callable[[Value], Angle], function: Callable[[Angle], Value]) -> Callable[[Value], Value]:
    """A circular function. All those of one argument share its reduction and its two polynomials."""

    def routine(x: Value) -> Value:
        result = function(x.builder.once((measure, x), lambda: measure(x)))
        return result.first_lane() if result.ref.varying and not x.ref.varying else result

    return routine


def _from_half_pi(angle: Value) -> Value:
    high, middle, _ = HALF_PI[angle.dtype]
    return (-angle + high) + middle


def _small_asin(x: Value) -> tuple[Value, Value]:
    """Whether |x| is above 1/2, and asin(|x|) if it is not, else acos(|x|) / 2."""
    is_large = abs(x) > 0.5
    square = is_large.where(abs(x).fma(-0.5, 0.5), x * x)
    root = is_large.where(sqrt(square), abs(x))
    return is_large, (root * square).fma(polynomial(square, ASIN[x.dtype]), root)


def asin(x: Value) -> Value:
    is_large, angle = _small_asin(x)
    return copysign(is_large.where(_from_half_pi(angle * 2), angle), x)


def acos(x: Value) -> Value:
    is_large, angle = _small_asin(x)
    return is_large.where((x < 0).where(_from_half_pi(angle), angle) * 2, _from_half_pi(copysign(angle, x)))


def _first_quadrant(ratio: Value, is_steep: Value) -> Value:
    """The angle whose tangent, or if it is steep its cotangent, is `ratio`, from 0 to 1."""
    square = ratio * ratio
    angle = (ratio * square).fma(polynomial(square, ATAN[ratio.dtype]), ratio)
    return is_steep.where(_from_half_pi(angle), angle)


def atan(x: Value) -> Value:
    size = abs(x)
    is_steep = size > 1
    return copysign(_first_quadrant(is_steep.where(x.builder.op("div", 1, size), size), is_steep), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    ratio = is_steep.where(run, rise) / is_steep.where(rise, run)
    # That is NaN for two zeros or two infinities.
    angle = _first_quadrant(rise.equals(run).where((run > 0).cast(x.dtype), ratio), is_steep)
    return copysign(has_sign_bit(x).where(_from_half_pi(angle * 0.5) * 2, angle), y)


def hypot(x: Value, y: Value) -> Value:
    bias, b = EXPONENT_BIAS[x.dtype], x.builder
    larger, far = abs(x).at_least(abs(y)), 2.0 ** (bias * 2 // 3 + 4)
    is_huge, is_tiny = larger > 2.0 ** (bias // 4), larger < 2.0 ** -(bias // 4)
    scale, undo = (is_huge.where(1 / by, is_tiny.where(by, b.const(1, x.dtype))) for by in (far, 1 / far))
    x_scaled, y_scaled = x * scale, y * scale
    norm = sqrt(x_scaled.fma(x_scaled, y_scaled * y_scaled)) * undo
    return (abs(x).equals(math.inf) | abs(y).equals(math.inf)).where(math.inf, norm)
