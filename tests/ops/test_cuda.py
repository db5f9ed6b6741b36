"""Streams, graphs, launches and memory safety on the GPU."""

import sys

import pytest
import torch
from processes import python, run
from sanitizer import assert_sanitized
from support import BWD_BOTH, FWD_BOTH, FWD_ROW, ROOT, assert_same, every_form, normals

import cake_jit

pytestmark = pytest.mark.gpu


def gpu_activity(call):
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


@every_form
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_launch_and_no_allocation_but_the_outputs(form):
    x, grad = normals(320, 96, "cuda")
    assert gpu_activity(lambda: form.call(x[::2], grad[::2])) == ["gated_act_aligned"]
    assert gpu_activity(lambda: form.call(x[:0], grad[:0])) == []

    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    before = allocations()
    q = form.call(x, grad)
    form.call(x, grad, out=q)
    assert allocations() - before == 2 * (form.rowwise + form.colwise)


def test_runs_on_the_current_stream_without_synchronising():
    source, grad = normals(512, 512, "cuda")
    x, stream = torch.zeros_like(source), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        q = BWD_BOTH.call(x, grad)
        torch.cuda._sleep(10**9)
        x.copy_(source)
        BWD_BOTH.call(x, grad, out=q)
        assert not stream.query()
    stream.synchronize()
    assert_same(q, BWD_BOTH.expected(source, grad))


@every_form
def test_a_graph_replays_on_new_input(form):
    x, grad = normals(200, 256, "cuda")
    form.call(x, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = form.call(x, grad)
    for seed in (1, 2):
        torch._foreach_copy_([x, grad], normals(200, 256, "cuda", seed))
        graph.replay()
        assert_same(q, form.expected(x, grad))


def test_the_first_call_and_a_new_size_may_come_during_capture(tmp_path):
    python(
        """
        import torch
        from support import FWD_BOTH, assert_same, normals

        for rows in (8, 16384):
            x, _ = normals(rows, 8192, "cuda")
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                q = FWD_BOTH.call(x * 2, None)
            graph.replay()
            assert_same(q, FWD_BOTH.expected(x * 2, None))
        """,
        cwd=ROOT / "tests",
        env={"CAKE_JIT_CACHE_DIR": tmp_path},
    )


@pytest.mark.filterwarnings("ignore")
def test_inductors_cuda_graphs():
    compiled = torch.compile(
        lambda x: FWD_BOTH.call(x + 1, None), fullgraph=True, mode="reduce-overhead"
    )
    for seed in range(4):
        x, _ = normals(160, 128, "cuda", seed)
        assert_same(compiled(x), FWD_BOTH.expected(x + 1, None))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_a_device_that_is_not_current():
    x, _ = normals(64, 64, "cuda:1")
    assert_same(FWD_ROW.call(x, None), FWD_ROW.expected(x, None))
    assert torch.cuda.current_device() == 0


def test_a_chain_of_our_own_kernels_reads_no_stale_value():
    """Each reads, by the non-coherent path, a buffer that the one before it has just rewritten."""
    start = normals(64, 2048, "cuda")[1]
    first, second, up = start.clone(), start.clone(), torch.full_like(start, 1.5)

    def chain(synchronize):
        first.copy_(start)
        for _ in range(8):
            for source, target in (first, second), (second, first):
                cake_jit.gated_act(source, up, out=target)
                synchronize()

    chain(torch.cuda.synchronize)
    expected = first.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain(lambda: None)
    for _ in range(500):
        graph.replay()
        assert torch.equal(first, expected)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("share", range(4))
def test_seeded_options_and_params_under_compute_sanitizer(share, tool):
    script = [ROOT / "tests/run_every_program.py", share, 4]
    run(sys.executable, *script)  # builds
    assert_sanitized(tool, "gated_act", *script)
