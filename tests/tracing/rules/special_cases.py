"""The special cases of the Array API standard (2024.12), for the functions that fuse.

A row is `functions: operands -> result`, and `;` starts another row for the same functions. An operand
is a number, a class from `CLASSES`, or several of them joined by `|`. A complex number is its two
parts. In a result, `~` leaves the sign open, and `x` and `y` are the operands. A row that starts with `!`
is one where NumPy departs from the standard or may do so, and there NumPy's answer is the one that counts.
"""

CLASSES = {
    "zero": "0|-0",
    "infinite": "inf|-inf",
    "small": "0.25|0.75",
    "large": "1.5|2|3|100",
    "pos": "small|1|large",
    "neg": "-0.25|-0.75|-1|-1.5|-2|-3|-100",
    "nonzero": "pos|neg",
    "finite": "nonzero|zero",
    "number": "finite|infinite",
    "any": "number|nan",
}

UNARY = """
abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor log log1p log2 log10: nan -> nan
reciprocal round sign sin sinh sqrt square tan tanh trunc: nan -> nan
asin asinh atan atanh ceil expm1 floor log1p round sin sinh sqrt tan tanh trunc: zero -> x
asinh ceil floor round sinh trunc: infinite -> x
acosh exp expm1 log log1p log2 log10 sqrt: inf -> inf
abs square: zero -> 0; infinite -> inf
acos asin atanh: large|inf|-1.5|-100|-inf -> nan
acos acosh log log2 log10: 1 -> 0
acosh: small|zero|neg|-inf -> nan
atan: inf -> pi/2; -inf -> -pi/2
atanh: 1 -> inf; -1 -> -inf
ceil floor round trunc: 1|-3|100 -> x
cos cosh exp: zero -> 1
cos sin tan: infinite -> nan
cosh: infinite -> inf
exp: -inf -> 0
expm1: -inf -> -1
isfinite: finite -> True; infinite|nan -> False
isinf: infinite -> True; finite|nan -> False
isnan: nan -> True; number -> False
log log2 log10: zero -> -inf
log log2 log10 sqrt: neg|-inf -> nan
log1p: -1 -> -inf; -1.5|-inf -> nan
reciprocal: 0 -> inf; -0 -> -inf; inf -> 0; -inf -> -0
round: 0.5 -> 0; -0.5 -> -0; 1.5|2.5 -> 2; -1.5|-2.5 -> -2
sign: pos|inf -> 1; neg|-inf -> -1; zero -> ~0
signbit: 0|pos|inf|nan -> False; -0|neg|-inf|-nan -> True
tanh: inf -> 1; -inf -> -1
"""

BINARY = """
add atan2 divide floor_divide logaddexp maximum minimum multiply: nan any -> nan; any nan -> nan
nextafter remainder subtract: nan any -> nan; any nan -> nan
add: inf -inf -> nan; -inf inf -> nan; inf inf -> inf; -inf -inf -> -inf; infinite finite -> x
add: finite infinite -> y; -0 -0 -> -0; zero 0 -> 0; 0 -0 -> 0; zero nonzero -> y
add: nonzero zero -> x; 3 -3 -> 0
subtract: inf inf -> nan; -inf -inf -> nan; infinite finite -> x; -0 0 -> -0; zero -0 -> 0; 0 0 -> 0; 3 3 -> 0
atan2: pos|inf zero -> pi/2; neg|-inf zero -> -pi/2; zero 0|pos|inf -> x; 0 -0|neg|-inf -> pi
atan2: -0 -0|neg|-inf -> -pi; pos inf -> 0; pos -inf -> pi; neg inf -> -0; neg -inf -> -pi; inf finite -> pi/2
atan2: -inf finite -> -pi/2; inf inf -> pi/4; inf -inf -> 3pi/4; -inf inf -> -pi/4; -inf -inf -> -3pi/4
copysign: 3|-3 0|pos|inf|nan -> 3; 3|-3 -0|neg|-inf|-nan -> -3; zero -nan -> -0; infinite nan -> inf
divide floor_divide: infinite infinite -> nan; zero zero -> nan; zero pos|inf -> x; 0 neg|-inf -> -0
divide floor_divide: -0 neg|-inf -> 0; pos|inf 0 -> inf; pos|inf -0 -> -inf; neg|-inf 0 -> -inf
divide floor_divide: neg|-inf -0 -> inf; pos inf -> 0; neg -inf -> 0
divide: infinite pos -> x; inf neg -> -inf; -inf neg -> inf; pos -inf -> -0; neg inf -> -0
! floor_divide: infinite pos -> x; inf neg -> -inf; -inf neg -> inf; pos -inf -> -0; neg inf -> -0
equal: nan any -> False; any nan -> False; zero zero -> True; inf inf -> True
equal: -inf -inf -> True; inf -inf -> False
not_equal: nan any -> True; any nan -> True; zero zero -> False; inf inf -> False; inf -inf -> True
hypot: infinite any -> inf; any infinite -> inf; zero 0|pos -> y; 0|pos zero -> x; zero -3 -> 3
hypot: finite|nan nan -> nan; nan finite -> nan
logaddexp: inf number -> inf; number inf -> inf
multiply: infinite zero -> nan; zero infinite -> nan; infinite|zero pos -> x; pos infinite|zero -> y
multiply: inf neg|-inf -> -inf; -inf neg|-inf -> inf; 0 neg|-0 -> -0; -0 neg|-0 -> 0
nextafter: -0 0 -> 0; 0 -0 -> -0
pow: small|large|neg|zero|infinite|nan nan -> nan; any zero -> 1; nan nonzero|infinite -> nan; 1 number -> 1
pow: large|-2|infinite inf -> inf; large|-2|infinite -inf -> 0; -1 infinite -> 1; small|-0.25|zero inf -> 0
pow: small|-0.25|zero -inf -> inf; inf pos -> inf; inf neg -> 0; 0 pos -> 0; 0 neg -> inf
pow: -inf 1|3 -> -inf; -inf 0.5|1.5|2 -> inf; -inf -1|-3 -> -0; -inf -0.5|-2 -> 0
pow: -0 1|3 -> -0; -0 0.5|1.5|2 -> 0; -0 -1|-3 -> -inf; -0 -0.5|-2 -> inf; neg small|1.5|-1.5 -> nan
remainder: infinite number -> nan; number zero -> nan; zero pos|inf -> 0; zero neg|-inf -> -0
remainder: pos inf -> x; pos -inf -> y; neg inf -> y; neg -inf -> x
"""

# Each also holds for the conjugates. `cis` stands for the signs of the cosine and sine of the imaginary part.
COMPLEX = """
abs: infinite any -> inf 0; any infinite -> inf 0; zero 0|pos -> y 0; 0|pos zero -> x 0
abs: nan finite|nan -> nan 0; finite nan -> nan 0
cosh: 0 0 -> 1 0; 0 inf|nan -> nan ~0; nonzero inf|nan -> nan nan; inf 0 -> inf 0; inf nonzero -> inf cis
cosh: inf inf -> ~inf nan; inf nan -> inf nan; nan zero -> nan ~0; nan nonzero|nan -> nan nan
exp: zero 0 -> 1 0; finite inf|nan -> nan nan; inf 0 -> inf 0; -inf finite -> 0 cis; inf nonzero -> inf cis
exp: -inf inf|nan -> ~0 ~0; inf inf|nan -> ~inf nan; nan 0 -> nan 0; nan nonzero|inf|nan -> nan nan
expm1: zero 0 -> ~0 0; finite inf|nan -> nan nan; inf nonzero -> inf cis; nan nonzero|inf|nan -> nan nan
! expm1: inf 0 -> inf 0; -inf inf|nan -> -1 ~0; inf inf|nan -> ~inf nan; nan 0 -> nan 0; -inf 0|1 -> -1 0
isfinite: finite finite -> 1 0; infinite|nan any -> 0 0; any infinite|nan -> 0 0
isinf: infinite any -> 1 0; any infinite -> 1 0; finite|nan finite|nan -> 0 0
isnan: nan any -> 1 0; any nan -> 1 0; number number -> 0 0
log: -0 0 -> -inf pi
log log2 log10: 0 0 -> -inf 0
log1p: -1 0 -> -inf 0
log log1p: finite inf -> inf pi/2; -inf pos -> inf pi; -inf inf -> inf 3pi/4; inf inf -> inf pi/4
log log1p log2 log10: finite|nan nan -> nan nan; inf pos -> inf 0; infinite nan -> inf nan
log log1p log2 log10: nan finite -> nan nan; nan inf -> inf nan
round: zero|infinite|nan|3 zero|infinite|nan|3 -> x y; 2.5 -0.5 -> 2 -0
sign: zero zero -> ~0 ~0; nan finite|nan -> nan nan; finite nan -> nan nan
! sign: nan infinite -> nan nan; infinite nan -> nan nan
sinh: 0 0 -> 0 0; 0 inf|nan -> ~0 nan; pos inf|nan -> nan nan; inf 0 -> inf 0; inf pos -> inf cis
sinh: inf inf|nan -> ~inf nan; nan 0 -> nan 0; nan nonzero|nan -> nan nan
sqrt: zero 0 -> 0 0; any inf -> inf inf; finite nan -> nan nan; -inf nan -> nan ~inf; inf nan -> inf nan
sqrt: nan finite|nan -> nan nan
! sqrt: -inf pos -> nan nan; inf pos -> 0 inf
tanh: 0 0 -> 0 0; nonzero inf|nan -> nan nan; inf 0.25|1 -> 1 0; inf inf|nan -> 1 ~0; nan 0 -> nan 0
tanh: nan nonzero|nan -> nan nan
! tanh: 0 inf|nan -> 0 nan; inf 2|3 -> 1 0
cos: 0 0 -> 1 ~0; inf|nan 0 -> nan ~0; inf|nan nonzero -> nan nan; 0 inf -> inf ~0; inf|nan inf -> ~inf nan
cos: zero nan -> nan ~0; nonzero|nan nan -> nan nan
sin: 0 0 -> 0 0; inf|nan 0 -> nan ~0; inf|nan nonzero -> nan nan; 0 inf -> 0 inf; inf|nan inf -> nan ~inf
sin: 0 nan -> 0 nan; nonzero|nan nan -> nan nan
tan: 0 0 -> 0 0; inf|nan nonzero -> nan nan; 0.25|1 inf -> 0 1; inf|nan inf -> ~0 1; 0 nan -> 0 nan
square: nan nan -> nan nan
! reciprocal: nan nan -> nan nan; zero zero -> inf nan
"""
