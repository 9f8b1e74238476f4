"""A bundle runs without the compiler, steps through video, and takes other libraries' arrays."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
from motion import EXAMPLES, PRINTED, USUAL, assert_close, compiled, noise, stacked

import napc
from napc.bundle.folder import write_bundle

# Makes these imports fail, and then runs the script.
WITHOUT_COMPILER = """
import runpy, sys
sys.modules.update(dict.fromkeys(["napc", "yaml", "jinja2", "jsonschema", "fastjsonschema"]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
# The allocators' own counts are exact, while the resident memory also moves with what the system does.
MANY_FRAMES = """
import ctypes, sys
import numpy as np, napc_runtime
class Heap(ctypes.Structure):
    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in names.split()]
heap = ctypes.CDLL(None).mallinfo2
heap.restype = Heap
stream, frame = napc_runtime.load(sys.argv[1], "cpu").stream(), {"video": np.ones((2, 2), np.float32)}
for frames in (1000, 100_000):
    for _ in range(frames):
        outputs = stream.step(frame)
    print(heap().hblkhd + heap().uordblks, sys.getallocatedblocks(), int(outputs["background"].sum()))
"""


def python(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_example_runs_where_the_compiler_cannot_be_imported(tmp_path):
    write_bundle(compiled("cpu").bundle, tmp_path / "made")
    moved = (tmp_path / "made").rename(tmp_path / "moved é")
    assert python(WITHOUT_COMPILER, EXAMPLES / "runtime_alone.py", moved) == PRINTED


# The network has a buffered input, and a feature that starts from the first frame.
@pytest.mark.parametrize(("backend", "size"), [("cpu", (7, 19)), ("cuda-sim", (7, 19)), ("cuda-sim", USUAL)])
def test_a_stream_equals_a_sequence_run(backend, size):
    video, stream = noise(2, 5, 1, *size), compiled(backend).stream()
    expected = compiled("reference").run({"video": video}, every_step=True)
    assert_close(compiled(backend).run({"video": video}, every_step=True), expected)
    for _ in range(2):
        assert_close(stacked([stream.step({"video": video[:, t]}) for t in range(5)]), expected)
        stream.reset()


def test_streams_keep_their_states_from_each_other_and_from_the_caller():
    net, videos = compiled("cpu"), noise(2, 4, 1, 7, 19)
    streams, frame, seen = [net.stream(), net.stream()], np.empty((7, 19), np.float32), [[], []]
    for t, n in np.ndindex(4, 2):
        frame[...] = videos[n, t, 0]
        outputs = streams[n].step({"video": frame})
        seen[n].append({name: array.copy() for name, array in outputs.items()})
        outputs["background"].fill(np.nan)
    for n in range(2):
        assert_close(stacked(seen[n]), compiled("reference").run({"video": videos[n : n + 1]}, every_step=True))


def test_a_frame_of_another_size_is_refused_and_the_stream_goes_on():
    video, stream = noise(1, 2, 1, 7, 19), compiled("cpu").stream()
    stream.step({"video": video[:, 0]})
    with pytest.raises(napc.ArgumentError, match=r"frames are 1 x 7 x 19, but this one is 1 x 8 x 19; call reset"):
        stream.step({"video": noise(8, 19)})
    assert_close(stream.step({"video": video[:, 1]}), compiled("reference").run({"video": video}))


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_a_stream_takes_constant_memory_over_100_000_frames(tmp_path):
    write_bundle(compiled("cpu").bundle, tmp_path)
    lines = python(MANY_FRAMES, tmp_path).splitlines()
    before, after = (np.array(line.split(), int) for line in lines)
    allocated, objects, _ = after - before
    # The smallest allocation, once for each frame, would add 1,600 kB.
    assert allocated < 100_000
    assert objects < 100
    assert after[-1] == 4


class Foreign:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array, device=None):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = (lambda: device) if device else array.__dlpack_device__


@pytest.mark.parametrize("view", [np.asarray, lambda x: x.swapaxes(2, 3), lambda x: x.astype(np.float64)])
def test_arrays_come_and_go_by_dlpack(view):
    net, video = compiled("cpu"), view(noise(2, 1, 7, 19))
    outputs = net.run({"video": Foreign(video)})
    assert_close(outputs, compiled("reference").run({"video": video}))
    assert_close(net.stream().step({"video": Foreign(video)}), compiled("reference").run({"video": video}, 1))
    assert np.shares_memory(np.from_dlpack(outputs["motion"]), outputs["motion"])


def test_an_array_on_a_gpu_is_refused_by_the_cpu():
    with pytest.raises(napc.ArgumentError, match='input "video" is on a GPU, but the backend is cpu; copy it'):
        compiled("cpu").run({"video": Foreign(noise(7, 19), device=(2, 0))})
