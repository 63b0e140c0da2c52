import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs.config.secrets import HIDDEN, Secrets, hide

X = "s3cr3tVALUE"


@pytest.mark.parametrize(
    "line",
    [
        f"export HF_TOKEN={X}",
        f"export A=1 WANDB_API_KEY='{X} two' B=2",
        f'AWS_SECRET_ACCESS_KEY="{X}" aws s3 sync a b',
        f"PGPASSWORD={X} psql",
        f"huggingface-cli login --token {X}",
        f"wandb login --relogin {X}",
        f"docker login -u me -p {X} registry",
        f"curl -u me:{X} -H 'Authorization: Bearer {X}' https://example.org/?a=1&token={X}",
        f"pip install git+https://me:{X}@example.org/a.git",
        f"export DB=postgres://me:p@{X}@example.org/db",
        f"ALL,A=1,HF_TOKEN={X},B=2",
        f'{{"api_key": "{X}", "lr": 1}}',
        f"  password: {X}",
        f"export OPENAI_API_KEYS={X} HF_TOKENS={X} my_key={X} DB_PASSWORD='${X}'",
        f"aws configure set aws_secret_access_key {X}",
        f"wandb login --host https://example.org {X}",
        f"curl -H 'Authorization: Token {X}'",
    ],
)
def test_a_secret_in_a_line_is_hidden_and_hiding_it_again_changes_nothing(line):
    assert X not in hide(line)
    assert hide(hide(line)) == hide(line)
    assert hide(line)[:4] == line[:4]


def test_only_the_secret_goes():
    assert hide(f"ALL,HF_TOKEN={X},B=2") == f"ALL,HF_TOKEN={HIDDEN},B=2"
    assert hide(f"https://me:{X}@example.org/a") == f"https://me:{HIDDEN}@example.org/a"


@pytest.mark.parametrize(
    "args",
    [
        ["--hf-token", X],
        [f"--hub_token={X}"],
        ["--wandb-key", X],
        [f"+logger.apiKey={X}"],
        ["--db-password", f"-{X} and more"],
        ["--data", f"s3://me:{X}@bucket/a"],
        ["hf_" + X * 3],
        *([name, X] for name in ("--db-pass", "--gemini-key", "--hf-auth", "--hf-token-read", "HUB.TOKEN", "--key")),
    ],
)
def test_a_secret_among_the_arguments_is_hidden_there_and_in_any_message(args):
    secrets = Secrets(args, {}, {})
    assert X not in " ".join(secrets.in_arguments(args)) + secrets.in_text(f"ValueError: {args}")
    assert not Secrets(secrets.in_arguments(args), {}, {})


def test_what_training_calls_a_token_or_a_key_is_no_secret():
    args = "--tokenizer gpt2 --max_tokens 512 --eos-token </s> --text-key body --use_auth_token True --token-file a"
    args += " --lr 1e-3 model.pad_token=0 --url https://example.org:8080/a@b --push_to_hub_token --seed 1"
    args += " --key accuracy --pool-token mean --secret-len 32 MODEL.SORT_KEY=sentence1 --use-auth-token data.json"
    settings = {
        "env": {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "9", "HF_TOKEN_PATH": "/a", "PWD": "/"},
        "setup": ["export HF_TOKEN=$(cat ~/.token)", 'export WANDB_API_KEY="$MINE"', "mkdir -p a", "python -u a:b"],
        "sbatch": {"export": "ALL,HF_TOKEN", "hold": True},
    }
    secrets = Secrets(args.split(), settings, {"key": "none", "drop_token": "0.1"})
    assert not secrets
    assert (secrets.in_arguments(args.split()), secrets.in_table(settings)) == (args.split(), settings)


@given(st.text(st.characters(min_codepoint=32, max_codepoint=0x2FF), min_size=6).filter(lambda text: text[:2] != "--"))
def test_any_password_is_hidden_whole(password):
    args, settings = ["--password", password, f"--api-key={password}"], {"env": {"MY_TOKEN": password}}
    secrets = Secrets(args, settings, {})
    assert secrets.in_arguments(args) == ["--password", HIDDEN, f"--api-key={HIDDEN}"]
    assert secrets.in_table(settings) == {"env": {"MY_TOKEN": HIDDEN}}
