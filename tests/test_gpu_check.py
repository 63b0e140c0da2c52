from tests.support import ROOT, write


def test_without_a_gpu_it_says_so_and_it_needs_no_submitit(here):
    write("site/submitit.py", "raise ImportError")
    env = {"PYTHONPATH": str(here.folder / "site"), "PYTHON": "python"}
    assert "finds no GPU" in here.run(ROOT / "scripts" / "gpu-check", env=env, code=2).stderr
    program = f"import ddpjobs; print(ddpjobs.run({here.script('', name='project/train.py')!r}, ranks=1).state)"
    assert here.run("python", "-c", program, env=env).stdout == "completed\n"
