import sys

import pytest

from tests.doubles import async_gpu
from tests.support import ROOT

UNTIL_THE_FIRST_KERNEL = """
    import contextlib, runpy, sys, torch._dynamo

    def check(*_):
        print("deterministic:", torch.are_deterministic_algorithms_enabled(), os.environ.pop("CUBLAS_WORKSPACE_CONFIG"))
        raise InterruptedError

    torch.nn.modules.module.register_module_forward_pre_hook(check)
    jobs, sys.argv[1:] = sys.argv[1:], []
    for job in jobs:
        if not os.fork():
            with contextlib.suppress(InterruptedError):
                runpy.run_path(job, run_name="__main__")
            sys.stdout.flush()
            os._exit(0)
        os.wait()
"""


@pytest.mark.release
def test_the_jobs_that_promise_the_same_weights_have_deterministic_kernels_on_a_gpu(here):
    jobs = ROOT / "jobs" / "time_limit.py", ROOT / "jobs" / "gpu_neighbours.py"
    done = here.run(sys.executable, here.script(UNTIL_THE_FIRST_KERNEL), *jobs, env=async_gpu.environment())
    assert done.stdout.count("deterministic: True :4096:8") == 2, done.stderr
