"""The accuracy of csrc/common/math.h against the C library's long double functions."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
SAMPLE_COUNT = 8192
PI = 4 * np.arctan(np.longdouble(1))

# The compiler command, and the emulator that runs its output.
TOOLCHAINS = {
    "default": (["c++"], []),
    "host": (["c++", "-march=native"], []),
    "aarch64": (["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"]),
}

pytestmark = [
    pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="long double is double"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


FUNCTIONS = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sigmoid": compute_sigmoid,
    "sigmoid_of_negative": lambda x: compute_sigmoid(-x),
    "softplus": lambda x: np.logaddexp(0, x),
    "softplus_of_negative": lambda x: np.logaddexp(0, -x),
}
ANGLE_FUNCTIONS = {
    "sin": np.sin,
    "cos": np.cos,
    "sin_degrees": lambda x: np.sin(np.fmod(x, 360) * PI / 180),
    "cos_degrees": lambda x: np.cos(np.fmod(x, 360) * PI / 180),
}


@pytest.fixture(scope="module", params=TOOLCHAINS)
def driver_command(request, tmp_path_factory):
    compiler, emulator = TOOLCHAINS[request.param]
    if not all(map(shutil.which, [compiler[0], *emulator])):
        pytest.skip(f"needs {compiler[0]} {' '.join(emulator)}")
    if request.param != "default" and platform.machine() != "x86_64":
        pytest.skip("the default toolchain covers this processor")
    program = tmp_path_factory.mktemp("math") / "math_driver"
    flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-DIOU_TARGET=test", f"-I{ROOT / 'csrc'}"]
    source = ROOT / "tests/native/math_driver.cpp"
    subprocess.run([*compiler, *flags, source, "-o", program], check=True)
    return [*emulator, program]


@pytest.fixture(params=[np.float32, np.float64])
def float_info(request):
    return np.finfo(request.param)


@pytest.fixture
def evaluate(driver_command, float_info):
    """Runs a function on vectors, after checking that scalars give the same result."""

    def evaluate_function(name, x, y=None):
        operands = np.stack([x, x if y is None else y]).astype(float_info.dtype)
        operands = np.pad(operands, ((0, 0), (0, -len(x) % 16)))
        results = []
        for mode in ("scalar", "vector"):
            command = [*driver_command, name, float_info.dtype.name, mode]
            output = subprocess.check_output(command, input=operands.tobytes())
            results.append(np.frombuffer(output, float_info.dtype)[: len(x)])
        np.testing.assert_array_equal(*results)
        return results[1]

    return evaluate_function


def make_arguments(info):
    """Special values, every binade with both signs, the range of exp, and the vicinity of 1."""
    rng = np.random.default_rng(0)
    special = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    exponents = rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, SAMPLE_COUNT)
    exp_range = np.log(info.max) * rng.uniform(0, 1.02, SAMPLE_COUNT)
    near_one = 1 + rng.uniform(-1, 1, SAMPLE_COUNT) ** 5
    small = rng.uniform(0, 4, SAMPLE_COUNT)
    x = np.concatenate([special, 2**exponents, exp_range, near_one, small]).astype(info.dtype)
    return np.concatenate([x, -x])


def assert_accurate(actual, expected, tolerance, info):
    """`tolerance` is relative. Results near the subnormal range may be flushed to 0."""
    rounded = expected.astype(info.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    bound = tolerance * np.abs(expected) + 1.5 * info.tiny
    assert (np.abs(actual - expected) <= bound)[finite].all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_relative_error(evaluate, float_info, name):
    x = make_arguments(float_info)
    expected = FUNCTIONS[name](x.astype(np.longdouble))
    assert_accurate(evaluate(name, x), expected, 2.5 * float_info.eps, float_info)


def test_exact_values(evaluate):
    assert evaluate("exp", [0, -np.inf]).tolist() == [1, 0]
    assert evaluate("expm1", [0, -np.inf]).tolist() == [0, -1]
    assert evaluate("log", [1]).tolist() == [0]
    assert evaluate("pow", [0, 0, 1, 3], [0.5, 0, 2.7, 0]).tolist() == [0, 0, 1, 1]
    quarter_turns = 90 * np.arange(-4000, 4000)
    assert evaluate("sin_degrees", quarter_turns).tolist() == [0, 1, 0, -1] * 2000
    assert evaluate("cos_degrees", quarter_turns).tolist() == [1, 0, -1, 0] * 2000


def test_pow(evaluate, float_info):
    x = np.abs(make_arguments(float_info))
    y = np.random.default_rng(1).uniform(0.05, 4, len(x)).astype(x.dtype)
    expected = np.power(x.astype(np.longdouble), y)
    condition = 1 + np.nan_to_num(np.abs(y * np.log(x)), posinf=0)
    assert_accurate(evaluate("pow", x, y), expected, 2.5 * float_info.eps * condition, float_info)


@pytest.mark.parametrize("name", ANGLE_FUNCTIONS)
def test_sincos(evaluate, float_info, name):
    rng = np.random.default_rng(2)
    x = rng.uniform(-1, 1, 4 * SAMPLE_COUNT) * 2 ** rng.uniform(-3, 29, 4 * SAMPLE_COUNT)
    x = x.astype(float_info.dtype)
    expected = ANGLE_FUNCTIONS[name](x.astype(np.longdouble))
    assert np.abs(evaluate(name, x) - expected).max() <= float_info.eps

    x = make_arguments(float_info)
    actual = evaluate(name, x)
    np.testing.assert_array_equal(np.abs(actual) <= 1, np.isfinite(x))
