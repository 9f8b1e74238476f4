"""The C export builds without warnings, and gives what the Python runtime gives."""

import ctypes
import multiprocessing
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from motion import (
    EXAMPLES,
    PRINTED,
    SPEC,
    USUAL,
    WARNINGS,
    WEIGHTS,
    assert_close,
    blank_outputs,
    check_pullback,
    check_state,
    compiled,
    expected_gradient,
    gradient,
    need,
    noise,
    run,
    sizes_of,
    stacked,
    step,
)
from safetensors.numpy import save

from benchmarks.exported import Exported, ExportError, Sizes, Span, build, span, spans
from napc.export.c import export_c
from napc.spec import load_network
from napc_runtime import toolchain
from napc_runtime.arguments import MAX_STEPS
from plans import one_layer

BAD_ARGUMENT, BAD_WEIGHTS, NO_MEMORY = 1, 2, 3
NOW, BEFORE = WEIGHTS
# Without parameters, tied to its size, and with names that C and the thread pool have taken.
POOL = {
    "napc": 1,
    "name": "pool",
    "size": {"height": 2, "width": 2},
    "steps": 1,
    "layers": [
        {"name": "int", "features": [{"name": "float", "input": True}]},
        {
            "name": "top",
            "scale": "global",
            "features": [{"name": "y1", "projections": {"all": {"from": "int.float", "weights": [[1, 1], [1, 10]]}}}],
        },
    ],
    "outputs": {"NAN": "top.y1"},
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    need("cmake", "gcc")
    folder = tmp_path_factory.mktemp("c") / "with spaces"
    export_c(load_network(SPEC), folder, weights=WEIGHTS)
    return build(folder, "-DCMAKE_C_COMPILER=gcc", f"-DCMAKE_C_FLAGS={' '.join(WARNINGS)}")


@pytest.fixture
def net(library):
    net = Exported(library)
    yield net
    net.destroy()


def refused(status, message):
    return pytest.raises(ExportError, match=f"^{status}: .*{re.escape(message)}")


def build_and_run(compiler, source, library, *arguments):
    program = library.with_name(source.stem)
    places = f"-I{library.parents[1]}", f"-Wl,-rpath,{library.parent}"
    toolchain.run([compiler, *WARNINGS, "-pedantic", *places, str(source), str(library), f"-o{program}"])
    return toolchain.run([str(program), *map(str, arguments)])


def vector_of(net):
    function = net.function("parameters")
    function.restype = Span
    held = function(net.handle)
    return np.frombuffer(ctypes.string_at(held.data, 4 * held.count), np.float32)


# Between them, these take the plans with columns and with examples in the lanes, and the sweep.
@pytest.mark.parametrize("shape", [(1, 1, *USUAL), (2, 3, 1, 7, 19), (64, 1, 3, 2), (1, 2, 1, 701, 703)])
def test_run_equals_the_reference(net, shape):
    video = noise(*shape)
    for threads, every_step in [(1, False), (3, True)]:
        net.set_threads(threads)
        expected = compiled("reference").run({"video": video}, every_step=every_step)
        assert_close(run(net, video, every_step=every_step), expected)


def test_steps_equal_a_sequence_run_whatever_is_called_between_them(net):
    for video in noise(2, 4, 1, 7, 19), noise(1, 4, 1, 9, 40):
        steps = []
        for t in range(4):
            steps.append(step(net, video[:, t]))
            run(net, noise(3, 1, 30, 30 + t))
            with refused(BAD_ARGUMENT, "but this one is 1 x 2 x 3; call napc_motion_reset first"):
                step(net, noise(1, 1, 2, 3))
        assert_close(stacked(steps), compiled("reference").run({"video": video}, every_step=True))
        net.reset()


def test_gradient_equals_the_runtime(net):
    video, targets, weights = noise(2, 5, 1, 7, 19), noise(2, 5, 1, 4, 10), noise(5)
    assert_close(gradient(net, video, targets), expected_gradient(video, targets))
    still = noise(2, 1, 4, 10)
    assert_close(gradient(net, video, still, step_weights=weights), expected_gradient(video, still, weights))


def test_state(net):
    check_state(net)


def test_pullback(net):
    check_pullback(net)


def test_a_bad_pullback_is_refused_with_the_cause_and_writes_nothing(net):
    video, motion, result = noise(2, 1, 4, 6), noise(2, 1, 2, 3), np.full((2, 1, 4, 6), np.nan, np.float32)
    for message, *arguments in [
        ("needs the gradient of at least one of motion, background", None, span(None), spans(result)),
        ("all be for the last step, or all for every", spans(motion, noise(6, 48)), span(None), spans(result)),
        ("gradient has 9 floats; expected 8", spans(motion, None), span(noise(9)), spans(result)),
        ('gradient of input "video" has 12 floats; expected 48', spans(motion, None), span(None), spans(noise(12))),
        ('"video" overlaps another array', spans(None, result), span(None), spans(result)),
    ]:
        with refused(BAD_ARGUMENT, message):
            net.pullback(sizes_of(video), spans(video), *arguments)
    assert np.isnan(result).all()


def test_a_pullback_draws_the_random_numbers_of_the_last_call(tmp_path):
    need("cmake")
    scaled = {"name": "scaled", "combine": "a * b", "projections": {"a": "dice", "b": "image"}}
    network = load_network(one_layer({"name": "dice", "random": "uniform"}, scaled))
    export_c(network, tmp_path, layout={"cpu": {"plan": "columns"}}, without=["step"])
    net, ones, (drawn, earlier, found) = Exported(build(tmp_path)), np.ones(16, np.float32), noise(3, 16)
    call = Sizes(1, 4, 4, 1), spans(ones, None)
    net.run(*call, spans(earlier))
    net.run(*call, spans(drawn))
    for _ in range(2):
        net.pullback(*call, spans(ones), span(None), spans(found, None))
        assert found.tolist() == drawn.tolist() != earlier.tolist()
    net.set_seed(0)
    net.pullback(*call, spans(ones), span(None), spans(found, None))
    assert found.tolist() == earlier.tolist()
    net.destroy()


def test_a_bad_state_is_refused_with_the_cause(net):
    video, state = noise(2, 1, 4, 6), [noise(2, 1, 4, 6, seed=n + 1) for n in range(2)]
    call = sizes_of(video), spans(video), spans(*blank_outputs(video).values())
    with refused(BAD_ARGUMENT, "overlaps another array of the call"):
        net.run_with_state(*call, spans(*state), spans(*state))
    with refused(BAD_ARGUMENT, 'state "pixels.video" has 288 floats; expected 48 for [2, 1, 4, 6]'):
        net.run_with_state(*call, spans(noise(6, 48), None), None)
    with refused(BAD_ARGUMENT, 'next state "pixels.background" has 0 floats'):
        net.run_with_state(*call, None, spans(state[0], None))
    with refused(BAD_ARGUMENT, 'the stream has no state "pixels.video" yet; take a step first'):
        net.get_state(spans(*state))


def test_names_that_differ_in_case_share_no_constant(tmp_path):
    layout = {"cpu": {"plan": "columns"}}
    headers = [
        export_c(load_network(POOL), tmp_path / str(n), name=name, without=["gradient"], layout=layout)[0]
        for n, name in enumerate(("net", "Net", "NET"))
    ]
    source = tmp_path / "main.c"
    includes = "".join(f'#include "{header}"\n' for header in headers)
    source.write_text(includes + "int inputs = NAPC_NET_INPUTS + napc_Net_INPUTS + napc_NET_INPUTS;\n")
    assert toolchain.run(["gcc", *WARNINGS, "-fsyntax-only", str(source)]) == ""


def test_weights_that_are_not_finite_can_be_embedded(tmp_path):
    weights = WEIGHTS | {NOW: np.reshape([np.inf, -np.inf, np.nan, 0], (1, 1, 2, 2))}
    export_c(load_network(SPEC), tmp_path, weights=weights, without=["gradient"], layout={"cpu": {"plan": "columns"}})
    assert toolchain.run(["gcc", *WARNINGS, "-fsyntax-only", f"{tmp_path}/napc_motion.c"]) == ""


def test_under_a_memory_limit_the_gradient_keeps_less_history(net):
    video, target = noise(1, 400, 1, 16, 32), noise(1, 1, 8, 16)
    net.limit_memory(ctypes.c_int64(video.nbytes))
    assert_close(gradient(net, video, target), expected_gradient(video, target))
    net.limit_memory(ctypes.c_int64(1000))
    with refused(NO_MEMORY, "bytes, and there are 1000; pass fewer or smaller images"):
        gradient(net, video, target)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_on_threads_of_its_own(net):
    video = noise(4, 1, 200, 200)
    net.set_threads(2)
    expected = run(net, video)

    def in_child():
        assert_close(run(net, video), expected)
        net.destroy()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(300)
    child.kill()
    assert child.exitcode == 0


def test_an_empty_batch_has_no_loss(net):
    video = noise(0, 1, 7, 19)
    run(net, video)
    assert_close(gradient(net, video, noise(0, 1, 4, 10)), {"gradient": np.zeros(8), "loss": 0})


def test_new_parameters_hold_from_the_next_call_and_for_that_net_alone(net, library, tmp_path):
    video, other, python = noise(1, 3, 1, 7, 19), Exported(library), compiled("cpu")
    first = run(net, video)
    net.set_parameters(span(noise(8)))
    assert_close(run(net, video), python.run({"video": video}, parameters=noise(8)))
    assert_close(run(other, video), first)
    other.destroy()
    python.save(tmp_path / "wé.safetensors")
    net.load_weights(bytes(tmp_path / "wé.safetensors"))
    assert np.array_equal(vector_of(net), python.parameters.vector)
    assert_close(run(net, video), first)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (save({NOW: noise(1, 1, 2, 2, seed=2)}), f"for another network: they lack {BEFORE}"),
        (save({**WEIGHTS, "a.b.bias": noise(2)}), "for another network: they have the unknown a.b.bias"),
        (save({**WEIGHTS, NOW: noise(1, 4)}), f'"{NOW}" has shape [1, 1, 2, 2], but got [1, 4]'),
        (save({**WEIGHTS, NOW: np.ones((1, 1, 2, 2))}), "is stored as F64; load the file in napc and save it"),
        (save(WEIGHTS, {"note": 'a "}" \\', "napc_weights": "2"}), "have format 2, and this export reads up to 1"),
        (save(WEIGHTS)[:-1], "not a whole safetensors file"),
        (b"napc: 1\nsteps: 2\n", "not a whole safetensors file"),
    ],
    ids=["missing", "unknown", "shape", "type", "newer", "cut", "text"],
)
def test_wrong_weights_are_refused_and_change_nothing(net, content, message):
    net.set_parameters(span(noise(8)))
    with refused(BAD_WEIGHTS, message):
        net.read_weights(content, ctypes.c_size_t(len(content)))
    assert np.array_equal(vector_of(net), noise(8))


def test_an_unreadable_weights_file_is_named(net, tmp_path):
    for path, cause in [(tmp_path / "none", "No such file"), (tmp_path, "Is a directory")]:
        with refused(BAD_WEIGHTS, f"cannot read the weights in {path}: {cause}"):
            net.load_weights(bytes(path))


def test_bad_arguments_are_refused_with_the_cause(net):
    video = noise(2, 1, 4, 6)
    (motion, background), sizes = blank_outputs(video).values(), sizes_of(video)
    good = spans(video), spans(motion, background)
    calls = {
        "batch must be from 0 to 2147483647; got -1": (Sizes(-1, 4, 6, 6), *good),
        "height must be from 1": (Sizes(2, 0, 6, 6), *good),
        f"steps must be from 1 to {MAX_STEPS}; got 0": (Sizes(2, 4, 6, 0), *good),
        "is over 2^40": (Sizes(*[2**31 - 1] * 3, 6), *good),
        'input "video" has 48 floats; expected 72 for [3, 1, 4, 6], or that many for each': (Sizes(3, 4, 6, 6), *good),
        'input "video" is null': (sizes, ctypes.byref(Span(None, 48)), good[1]),
        "inputs is null": (sizes, None, good[1]),
        'output "motion" has 48 floats; expected 12': (sizes, good[0], spans(background, motion)),
        "all be for the last step, or all for every step": (sizes, good[0], spans(noise(6, 12), background)),
        '"background" overlaps another array': (sizes, good[0], spans(motion, video)),
    }
    for message, arguments in calls.items():
        with refused(BAD_ARGUMENT, message):
            net.run(*arguments)
    assert np.isnan(motion).all()

    for message, target, step_weights in [
        ("needs a target for at least one of motion, background", None, None),
        ('target "motion" has 48 floats', video, None),
        ("step_weights has 5 floats; expected 6", motion, noise(5)),
        ("the weight of step 1 is not finite", motion, np.full(6, np.inf, np.float32)),
    ]:
        with refused(BAD_ARGUMENT, message):
            gradient(net, video, target, step_weights=step_weights)
    with refused(BAD_ARGUMENT, "threads must be from 1 to 1024; got 0"):
        net.set_threads(0)
    with refused(BAD_ARGUMENT, "parameters has 7 floats; expected 8"):
        net.set_parameters(span(noise(7)))
    assert_close(run(net, video), compiled("reference").run({"video": video}))


def test_the_example_prints_where_the_square_is(tmp_path, library):
    weights = tmp_path / "start.safetensors"
    weights.write_bytes(save(dict(compiled("cpu").bundle.start)))
    assert build_and_run("gcc", EXAMPLES / "video.c", library, weights) == PRINTED


def test_cpp_includes_the_header(tmp_path, library):
    need("g++")
    source = tmp_path / "main.cpp"
    source.write_text(
        '#include "napc_motion.h"\n#include <stdio.h>\n'
        "int main() { for (size_t n = 0; auto *p = napc_motion_parameter(n); ++n)"
        ' printf("%s %s %zu %zu\\n", p->name, p->shape, p->offset, p->count); }\n'
    )
    assert build_and_run("g++", source, library) == f"{NOW} [1, 1, 2, 2] 0 4\n{BEFORE} [1, 1, 2, 2] 4 4\n"


def test_there_is_no_global_state_and_every_symbol_has_the_prefix(library):
    need("nm")
    listing = toolchain.run(["nm", "--defined-only", "--format=sysv", *map(str, library.parent.rglob("*.c.o"))])
    symbols = [[cell.strip() for cell in line.split("|")] for line in listing.splitlines() if "|" in line]
    assert {name[:12] for name, _, kind, *_ in symbols if kind.isupper()} == {"napc_motion_"}
    assert [name for name, *_, section in symbols if re.match(r"\.t?(data|bss)(?!\.rel\.ro)", section)] == []


def test_fast_math_is_refused(library):
    source = library.parents[1] / "napc_motion.c"
    done = subprocess.run(["gcc", "-E", "-ffast-math", source], capture_output=True, text=True)
    assert done.returncode
    assert "-ffast-math changes what the kernels compute" in done.stderr


def test_two_exports_link_into_one_program_that_is_clean_under_the_sanitizers(tmp_path):
    """With clang, and without -march, so that this takes the narrower vectors and none of the x86 instructions."""
    need("clang")
    files = [
        *export_c(load_network(SPEC), tmp_path / "motion"),
        *export_c(
            load_network(POOL), tmp_path / "pool", without=["gradient", "step"], layout={"cpu": {"plan": "columns"}}
        ),
    ]
    sources = [str(file) for file in [Path(__file__).with_name("exercise.c"), *files] if file.suffix == ".c"]
    flags = ["-std=c11", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-pthread", *WARNINGS]
    toolchain.run(["clang", *flags, f"-I{tmp_path}/motion", f"-I{tmp_path}/pool", *sources, "-lm", f"-o{tmp_path}/a"])
    compiled("cpu").save(tmp_path / "weights")
    printed = toolchain.run([f"{tmp_path}/a", f"{tmp_path}/weights"])
    assert printed == "46; the network's global layer ties it to 2 by 2 pixels; got 1 by 4\n"
