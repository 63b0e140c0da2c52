"""Whatever becomes of the terminal or the pipe that `run` prints in, the script gets to save."""

import os
import pty
import signal
import subprocess

import ddpjobs
from tests.support import wait_until, write

PRINTING = """
    import signal, time
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(time.monotonic()))
    report()
    while not told or time.monotonic() < told[0] + 1:
        print("x" * 2000)
        time.sleep(0.002)
    open("saved", "w").close()
"""


def test_ctrl_c_on_a_pipe_to_tee_lets_the_script_save(here):
    typed = f"ddpjobs run {here.script(PRINTING)} --dir run 2>&1 | tee log"
    shell = here.start("bash", "-c", typed, stdout=subprocess.DEVNULL, start_new_session=True)
    wait_until(lambda: (here.folder / "log").exists() and "xxx" in (here.folder / "log").read_text())
    os.killpg(shell.pid, signal.SIGINT)
    assert ddpjobs.Run("run").wait() == "cancelled"
    assert (here.folder / "saved").exists()


def test_ctrl_c_is_obeyed_while_no_one_reads_the_output(here):
    command = here.start("ddpjobs", "run", here.script(PRINTING), "--dir", "run")
    here.reports(1)
    wait_until(lambda: (here.folder / "run/logs/attempt-0/rank-0.log").stat().st_size > 1 << 20)
    command.send_signal(signal.SIGINT)
    assert ddpjobs.Run("run").wait() == "cancelled"
    assert (here.folder / "saved").exists()


def test_a_closed_terminal_lets_the_script_save(here):
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": {"TERM": "xterm"}}
    command = here.start("setsid", "--ctty", "ddpjobs", "run", here.script(PRINTING), "--dir", "run", **streams)
    os.close(theirs)
    while b"xxx" not in os.read(ours, 65536):
        pass
    os.close(ours)
    command.wait()
    assert (here.status()["reason"], (here.folder / "saved").exists()) == ("by SIGTERM", True)


def test_ctrl_c_in_a_python_program_that_waits_lets_the_script_save(here):
    study = here.start(
        "python", write("study.py", f"import ddpjobs; ddpjobs.run({here.script(PRINTING)!r}, dir='run')")
    )
    here.reports(1)
    study.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in study.communicate()[1]
    assert (here.status()["state"], (here.folder / "saved").exists()) == ("cancelled", True)


def test_a_flood_of_output_is_shown_whole_in_little_memory(here):
    script = here.script("sys.stdout.write(('x' * 999 + '\\n') * 200_000); sys.exit(1)")
    measure = "import atexit; atexit.register(lambda: open('status', 'w').write(open('/proc/self/status').read()))"
    command = here.start("python", "-c", f"{measure}; from ddpjobs.cli.app import main; main()", "run", script)
    assert sum(line.endswith("x\n") for line in command.stdout) == 200_000
    command.wait()
    kilobytes = (here.folder / "status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(kilobytes) < 150_000
