"""The choice of a CPU target, and code that is compiled in advance."""

import os
import pkgutil
from importlib import import_module

import pytest

import mixtura
from mixtura._jit import build, cache, targets
from mixtura._jit.kernel import KERNELS
from tests.jit.helpers import NUMBA_BLOCKER_DIRECTORY, run_script

V4, V3, BASELINE = targets.X86_TARGETS
UNPACKER_SYMBOL = "mixtura._jit.frames.unpack_arguments-float64"
VECTOR_SYMBOL = "mixtura.backends.sampling._apply_box_muller-float64"
SAMPLE_NORMALS = """
    import sys, numpy
    from mixtura.backends.sampling import sample_standard_normal
    sys.stderr.isatty = lambda: True
    print(sample_standard_normal(9, 99, numpy.random.default_rng(0)).tobytes().hex())
"""


@pytest.fixture
def select_target(monkeypatch, tmp_path):
    """Return a function that gives the target for CPU features and a list of shipped targets."""
    monkeypatch.setattr(targets, "TARGETS", targets.X86_TARGETS)
    monkeypatch.setattr(cache, "SHIPPED_ROOT", tmp_path)
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)

    def select(features, shipped_targets):
        host_features = {name: name in features for name in V4.features}
        monkeypatch.setattr(targets.llvm, "get_host_cpu_features", lambda: host_features)
        for target in shipped_targets:
            cache.get_shipped_directory(target.name).mkdir()
        return targets.get_target.__wrapped__()

    return select


@pytest.mark.parametrize(
    ("features", "shipped_targets", "expected"),
    [
        (V4.features, [V4, V3, BASELINE], V4),
        (V3.features, [V4, V3, BASELINE], V3),
        (set(), [V4, V3, BASELINE], BASELINE),
        (V4.features, [V3], V3),
        (V3.features, [V4], V3),
        (V4.features, [], V4),
    ],
)
def test_fastest_supported_target_with_code_is_chosen(
    select_target, features, shipped_targets, expected
):
    assert select_target(features, shipped_targets) == expected


@pytest.mark.parametrize("feature", sorted(V4.features))
def test_target_is_not_chosen_if_one_feature_is_absent(select_target, feature):
    actual = select_target(V4.features - {feature}, [V4, V3])
    assert actual == (BASELINE if feature in V3.features else V3)


@pytest.mark.parametrize(
    ("cpu_name", "features", "expected"),
    [
        ("x86-64-v3", V4.features, V3),
        ("generic", V4.features, BASELINE),
        ("x86-64-v4", V3.features, V3),
        ("znver4", V3.features, V3),
    ],
)
def test_numba_cpu_name_only_lowers_target(
    select_target, monkeypatch, cpu_name, features, expected
):
    monkeypatch.setenv("NUMBA_CPU_NAME", cpu_name)
    assert select_target(features, [V4, V3, BASELINE]) == expected


def test_build_lists_every_kernel_of_the_package():
    script = "from mixtura._jit import build; print(*build.list_symbols())"
    listed_names = {symbol.split("-")[0] for symbol in run_script(script).stdout.split()}
    for module in pkgutil.walk_packages(mixtura.__path__, "mixtura."):
        import_module(module.name)
    assert listed_names == {name for name in KERNELS if name.startswith("mixtura.")}


@pytest.fixture(scope="module")
def prebuilt_code():
    return build.compile_symbols([UNPACKER_SYMBOL, VECTOR_SYMBOL], targets.get_target())


@pytest.fixture
def installation(package_copy, prebuilt_code, tmp_path):
    """Ship `prebuilt_code` in a copy of the package, and return the environment that uses it."""
    directory_name = cache.get_shipped_directory(targets.get_target().name).name
    directory = package_copy / cache.SHIPPED_ROOT.name / directory_name
    directory.mkdir(parents=True)
    for symbol, code in prebuilt_code.items():
        cache.write_code_file(directory / symbol, code)
    return {"PYTHONPATH": package_copy.parent, "NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": tmp_path}


def test_shipped_code_runs_without_numba_and_gives_same_bits(installation):
    installation["PYTHONPATH"] = (
        f"{installation['PYTHONPATH']}{os.pathsep}{NUMBA_BLOCKER_DIRECTORY}"
    )
    process = run_script(SAMPLE_NORMALS, **installation)
    assert process.stderr == ""
    assert process.stdout == run_script(SAMPLE_NORMALS).stdout


@pytest.mark.parametrize("pattern", ["model/linalg.py", "_machine_code/*/*box_muller*"])
def test_mismatched_or_corrupt_shipped_code_is_compiled_with_notice(
    installation, package_copy, pattern
):
    expected = run_script(SAMPLE_NORMALS, **installation).stdout
    (path,) = package_copy.glob(pattern)
    path.write_bytes(path.read_bytes() + b"# Edited.\n")
    process = run_script(SAMPLE_NORMALS, **installation)
    assert process.stderr.count("compiling") == 1
    assert process.stdout == expected
