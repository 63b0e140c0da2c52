"""`ddpjobs new --from`, and the templates of the centres."""

import os
import random
import shlex
import subprocess
from pathlib import Path

import pytest

from ddpjobs.config.settings import Settings
from ddpjobs.config.templates import read_template
from ddpjobs.launch.commands.shell import preamble
from ddpjobs.launch.from_sbatch.convert import convert
from tests.support import ROOT, write

HEADER = "#!/bin/bash\n#SBATCH -N 2\n#SBATCH --gpus-per-node=4\n"
TORCHRUN = r"""#!/bin/bash -l
#SBATCH -J 'my job'   # a comment
#SBATCH --nodes 2 --ntasks-per-node=1
#SBATCH -c32
#SBATCH --gres=gpu:a100:4
#SBATCH --time=1-00:00:00
#SBATCH --mail-type=END
#SBATCH --mail-type=FAIL
#SBATCH --output=%j.out
#SBATCH --array=1-3
set -euo pipefail
#SBATCH --qos=late
module load cuda
if [ -d /fast ]; then
    export CACHE="/fast/$USER"
fi
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=$head
echo "master: $MASTER_ADDR"
BATCH=8
ARGS=(
    --batch $((BATCH * SLURM_NNODES))  # it's per step
    --title "two words"
)
NCCL_DEBUG=WARN srun --cpu-bind=none torchrun --nnodes $SLURM_NNODES --nproc_per_node=4 \
    --rdzv_endpoint "$MASTER_ADDR:29500" --max-restarts 3 train.py "${ARGS[@]}" 2>&1 | tee log
cp -r out /archive
"""


def converted(text):
    conversion = convert(write("job.sbatch", text), Path("job.toml"))
    write("job.toml", conversion.template)
    return read_template("job.toml", Settings())[0], conversion


def in_bash(line):
    """The words that a command line gives to ddpjobs."""
    script = f'ddpjobs() {{ printf "%s\\0" "$@"; }}\n{line}'
    return subprocess.check_output(["/bin/bash", "-c", script]).decode().split("\0")[:-1]


def test_a_torchrun_script_becomes_a_template_and_a_command_that_works(command):
    write("train.py")
    said = command("new", "--from", write("job.sbatch", TORCHRUN)).stdout.splitlines()
    settings = read_template("job", Settings())[0]
    assert (settings.name, settings.nodes, settings.gpu_count, settings.cpus_per_task) == ("my job", 2, 4, 8)
    assert (settings.time, settings.qos, settings.python) == ("1-00:00:00", None, "python")
    assert (settings.sbatch, settings.srun) == ({"gres": "gpu:a100:4", "mail-type": "END,FAIL"}, {"cpu-bind": "none"})
    assert settings.setup == (*TORCHRUN.splitlines()[12:16], "export NCCL_DEBUG=WARN")
    named = {int(line.split()[1].rstrip(":")) for line in said if line.startswith("  line ")}
    assert named == {9, 10, 11, 12, 17, 18, 19, 20, 21, 25, 27}
    *words, args = shlex.join(in_bash(said[-1])).partition(" -- ")
    assert args == "--batch 16 --title 'two words'"
    assert "--ntasks-per-node=4" in command(*shlex.split(words[0]), "--dry-run").stdout


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("#SBATCH -n 8\nsrun -ul python -u t.py a", {"ntasks_per_node": None, "python": None}),
        ("srun -n8 -c7 --gpus-per-task=1 /env/bin/python t.py a", {"pin": "rank", "python": "/env/bin/python"}),
        ("srun python -m torch.distributed.run --standalone t.py a", {"ntasks_per_node": 1}),
        (
            'export GO="accelerate launch --multi_gpu --num_processes 4 --mixed_precision bf16"\nsrun $GO t.py a',
            {"ntasks_per_node": 2, "env": {"ACCELERATE_MIXED_PRECISION": "bf16"}, "setup": ()},
        ),
        (
            ': "${NO_SUCH_IMAGE:=a.sqsh}"\nsrun --container-image $NO_SUCH_IMAGE --container-writable torchrun t.py a',
            {"srun": {"container-image": "a.sqsh", "container-writable": True}, "python": "python3"},
        ),
        (
            'srun apptainer exec a.sif bash -c "export RANK=\\$SLURM_PROCID; . v/bin/activate && python t.py a"',
            {"wrap": "apptainer exec a.sif bash -c '. v/bin/activate && exec \"$@\"' bash"},
        ),
        ("python prepare.py\ntorchrun t.py a\ntorchrun evaluate.py", {"setup": ("python prepare.py",)}),
        ("srun -n2 python prepare.py\nsrun -n8 python t.py a $*", {"setup": ("srun -n2 python prepare.py",)}),
        ("#SBATCH --ntasks-per-gpu=2\nsrun uv run t.py a", {"ntasks_per_node": 8, "wrap": "uv run"}),
        ("#SBATCH --environment=e\nsrun python3 t.py a", {"srun": {"environment": "e"}, "python": "python3"}),
        ("srun --export=ALL,A=1,RANK=0 site_exec python t.py a", {"setup": ("export A=1",), "wrap": "site_exec"}),
        (
            "srun bash -c '. v/on; MASTER_ADDR=$(a | b) SEED=$SLURM_PROCID python t.py a'",
            {"wrap": """bash -c '. v/on && export SEED=$SLURM_PROCID && exec "$@"' bash""", "setup": ()},
        ),
        (
            "export CUDA_VISIBLE_DEVICES=0,1,2,3\nexport HIP_VISIBLE_DEVICES=$SLURM_LOCALID\nsrun torchrun t.py a",
            {"setup": ("export CUDA_VISIBLE_DEVICES=0,1,2,3",)},
        ),
    ],
)
def test_the_ways_to_start_the_training(lines, expected):
    settings, conversion = converted(HEADER + lines)
    assert {key: getattr(settings, key) for key in expected} == expected
    assert conversion.command == "ddpjobs submit t.py --template job.toml -- a"


def test_what_only_the_job_knows_is_expanded_there():
    lines = "IMAGE=$(echo a b)\nV=$(pwd)\nsrun ./inside $IMAGE $V/bin/python t.py $SLURM_JOB_ID"
    settings, conversion = converted(HEADER + lines)
    write("inside", '#!/bin/sh\nprintf "%s|" "$@"').chmod(0o755)
    job = "\n".join([*settings.setup, f"{settings.wrap} {settings.python} rank.py"])
    assert subprocess.check_output(["/bin/bash", "-c", job], text=True) == f"a|b|{Path.cwd()}/bin/python|rank.py|"
    assert "will expand $SLURM_JOB_ID" in conversion.notes[-1]


def test_a_script_that_changes_its_directory():
    write("env.sh", "echo sourced")
    write("src/t.py")
    settings, conversion = converted(HEADER + "source env.sh\ncd src\ntorchrun -m t")
    assert conversion.command == f"cd src && ddpjobs submit -m t --template {Path('job.toml').absolute()}"
    assert subprocess.check_output(["/bin/bash", "-ec", "\n".join(settings.setup)], cwd="src") == b"sourced\n"


def test_setup_does_what_the_script_did_and_can_run_again_after_a_requeue():
    write(".env", "NAME=a")
    lines = "set -a\n. ./.env\nset +a\n[ -f none ] && . none\nrm -rf out\nmkdir out\ntorchrun t.py"
    settings, conversion = converted(HEADER + lines)
    attempt = "\n".join([*preamble(settings, "."), "printenv NAME >> out/saved"])
    for _ in range(2):
        subprocess.run(["/bin/bash", "-c", attempt], check=True)
    assert Path("out/saved").read_text() == "a\na\n"
    assert [one.text for one in conversion.left_out] == ["rm -rf out"]


def test_a_training_command_that_is_not_understood_stays_out_of_setup():
    settings, conversion = converted(HEADER + "module load a\nsrun bash run.sh\necho done")
    assert (settings.setup, [one.line for one in conversion.left_out]) == (("module load a",), [5, 6])
    assert "Replace SCRIPT" in conversion.notes[0]


@pytest.mark.slow
def test_the_arguments_are_those_that_bash_would_pass_and_nothing_is_run():
    pieces = ["a", "é", " ", " ", "''", '""', "$A", '"$A"', "$E", '"$E"', '"${L[@]}"', "${L[@]}", "$L", r"\;", r"\ "]
    pieces += ["'$(touch ran)'", r'"\$x\"\n"', "'\n'", r"$'\t\''", "${NO_SUCH:-d}", "${HOME}", '"#"', "\\\n", "'*'"]
    pieces += ["./job.sb*", " -{1,2}x ", '"{3,4}"', "$G"]
    choose = random.Random(0)
    words = " ".join("".join(choose.choices(pieces, k=4)) for _ in range(300))
    variables = "A=' x `touch ran`  y'\nE=\nG=*.sbatch\nL=(1 'two words' \"$A\")\n"
    settings, conversion = converted(f'{HEADER}{variables}echo "\'\x7f\\\\" $(touch ran)\ntorchrun t.py {words} end')
    assert in_bash(conversion.command)[5:] == in_bash(f"{variables}ddpjobs {words} end")
    assert settings.setup == ('echo "\'\x7f\\\\" $(touch ran)',)
    assert not os.path.exists("ran")


def test_secrets_are_not_shown_or_made_readable(command):
    lines = "T=abcdefg\ntorchrun t.py --hf-token $T --api-key $MINE\nexport HF_TOKEN=abcdef123456"
    write("job.sh", HEADER + lines).chmod(0o600)
    said = command("new", "--from", "job.sh").stdout
    assert "abcdef" not in said
    assert said.endswith("-- --hf-token '(hidden)' --api-key $MINE\n")
    assert Path("templates/job.toml").stat().st_mode & 0o077 == 0


def test_an_ascii_locale_gives_the_same_template_and_command(here):
    write("é.sh", HEADER + 'echo "démarrage ✓"\ncd données\ntorchrun t.py --name café')
    expected = convert(Path("é.sh"), Path("templates/é.toml"))
    strict = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert here.run("ddpjobs", "new", "--from", "é.sh", env=strict).stdout.endswith(f"{expected.command}\n")
    assert Path("templates/é.toml").read_text("utf-8") == expected.template


def test_bad_requests_change_nothing(refusal):
    assert "cannot read" in refusal("new", "--from", "missing.sh")
    assert "no line that starts with #SBATCH" in refusal("new", "--from", write("train.py", "import torch"))
    assert "unclosed quote" in refusal("new", "--from", write("open.sh", HEADER + "echo 'a\ntorchrun t.py"))
    write("templates/job.toml", "# edited")
    assert "already exists" in refusal("new", "--from", write("job.sh", HEADER + "torchrun t.py"))


@pytest.mark.parametrize(
    ("centre", "ranks", "shown"),
    [
        ("perlmutter", 4, "shifter python3"),
        ("frontier", 8, "rccl-net-plugin"),
        ("lumi", 8, "singularity run"),
        ("alps", 4, "--environment="),
        ("juwels", 4, "CUDA_VISIBLE_DEVICES=0,1,2,3"),
        ("leonardo", 4, "--gres=gpu:4"),
        ("jean-zay", 4, "--hint=nomultithread"),
        ("alliance", 4, "--gpus-per-node=h100:4"),
        ("parallelcluster", 8, "--container-image="),
    ],
)
def test_each_centres_template_makes_a_dry_run_by_the_command_in_its_header(centre, ranks, shown, command):
    text = (ROOT / "templates" / f"{centre}.toml").read_text()
    assert "and not run there" in text
    write("train.py")
    done = command(*text.partition("#   ddpjobs ")[2].partition("\n")[0].split(), "--dry-run")
    assert f"--ntasks-per-node={ranks}" in done.stdout
    assert shown in done.stdout + done.stderr
    assert "warning" not in done.stderr
