"""Fine-tunes a masked language model on a text file. Its gradients are large, so the network sets the pace.

    ddpjobs run lm-finetune -n 2 -- --small
    ddpjobs submit lm-finetune -N 2 --wait -- --text corpus.txt --compress fp16 --accumulate 4

The default text is the English of Python's language reference, which comes with Python. The model comes from the
Hugging Face hub, or from a folder. Where the nodes reach no hub, first run: hf download FacebookAI/roberta-base
"""

import argparse
import codecs
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

import ddpjobs

MASKED_SHARE = 0.15
IGNORED = -100
"""The label of a token that is not to be predicted."""
MAX_HELD_OUT = 64
MAX_TEXT_BYTES = 2**28
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}

Sample = tuple[torch.Tensor, torch.Tensor]


class Masked(Dataset[Sample]):
    """Hides some tokens of each sequence, as BERT's authors did. `job.loader` seeds the draws."""

    def __init__(self, sequences: torch.Tensor, tokenizer: Any) -> None:
        self.sequences, self.mask, self.words = sequences, tokenizer.mask_token_id, len(tokenizer)
        self.special = torch.tensor(tokenizer.all_special_ids)

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> Sample:
        tokens = self.sequences[index]
        chosen = (torch.rand(tokens.shape) < MASKED_SHARE) & ~torch.isin(tokens, self.special)
        fate = torch.rand(tokens.shape)
        hidden = torch.where(fate < 0.8, self.mask, torch.randint(self.words, tokens.shape))
        return torch.where(chosen & (fate < 0.9), hidden, tokens), torch.where(chosen, tokens, IGNORED)


def main() -> None:
    args = parse_arguments()
    job = ddpjobs.init()
    try:
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ddpjobs.UsageError(f"cannot make the folder {args.out}: {error.strerror}. Give another --out.") from None
    torch.manual_seed(args.seed)
    with job.span("load"):
        text = read_text(args.text)
        tokenizer, network = load_model(args.model, args.small)
        sequences = cut_into_sequences(text, tokenizer, args.length)
    count = min(MAX_HELD_OUT, max(1, len(sequences) // 10))
    masked = Masked(sequences[-count:], tokenizer)
    train, held_out = Masked(sequences[:-count], tokenizer), [masked[index] for index in range(count)]

    torch.manual_seed(args.seed + 1 + job.rank)  # Dropout differs by rank.
    model = job.ddp(network.train(), compress=args.compress)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr or (1e-3 if args.small else 5e-5))
    batch_size = args.batch * job.world_size
    train_loader = job.loader(train, global_batch_size=batch_size * args.accumulate, seed=args.seed)
    held_out_loader = job.loader(held_out, global_batch_size=batch_size, shuffle=False)
    job.track(model=model, optimizer=optimizer)

    def loss_of(tokens: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The mean over the hidden tokens, and their number. It is counted on the host, so as not to wait for a GPU."""
        tokens = tokens.to(job.device)
        attended = tokens != tokenizer.pad_token_id
        loss = model(input_ids=tokens, attention_mask=attended, labels=labels.to(job.device)).loss
        return loss, int((labels != IGNORED).sum())

    for epoch in job.epochs(args.epochs):
        for batch in job.steps(train_loader, args.accumulate, args.max_steps):
            loss, count = loss_of(*batch)
            job.backward(loss, count)
            if count:
                job.log(loss=loss)
            if job.sync_gradients:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

        total, seen = torch.zeros((), device=job.device), 0
        for batch in job.evaluate(held_out_loader):
            loss, count = loss_of(*batch)
            if count:
                total, seen = total + loss * count, seen + count
        job.log(held_out_loss=(held_out_loss := job.mean(total / seen, seen)))
        if job.is_main:
            print(f"epoch {epoch}, step {job.step}: held-out loss {held_out_loss:.3f}")

    if job.is_main and args.out:
        network.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)


def parse_arguments() -> argparse.Namespace:
    def positive(text: str) -> int:
        if not text.isdecimal() or not int(text):
            raise argparse.ArgumentTypeError(f"give a whole number from 1 up, not {text!r}")
        return int(text)

    parser = argparse.ArgumentParser(prog="lm-finetune", description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="FacebookAI/roberta-base", help="a name on the hub, or a folder")
    parser.add_argument("--small", action="store_true", help="its architecture with two narrow layers, untrained")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's language reference)")
    parser.add_argument("--length", type=positive, default=128, help="the tokens of a sequence")
    parser.add_argument("--batch", type=positive, default=8, help="the sequences of one rank's forward pass")
    parser.add_argument("--accumulate", type=positive, default=1, help="forward passes a step; the batch grows by it")
    parser.add_argument("--compress", choices=["fp16", "bf16"])
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--max-steps", type=positive)
    parser.add_argument("--lr", type=float, help="default: 5e-5, or 1e-3 with --small")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a folder for the trained model, as transformers loads it")
    return parser.parse_args()


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise ddpjobs.UsageError(f"{path} is over 256 MB, and each rank would hold it all. Give a part of it.")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ddpjobs.UsageError(f"cannot read {path}: {error.strerror}. Give --text a text file.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ddpjobs.UsageError(f"{path} is not plain text in UTF-8. Unpack it, or convert it with iconv.")
    return text


def load_model(name: str, small: bool) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError:
        raise ddpjobs.UsageError("lm-finetune needs transformers. Install the extra ddpjobs[jobs].") from None
    transformers.logging.disable_progress_bar()

    def load(**where: Any) -> tuple[Any, Any]:
        config, models = transformers.AutoConfig.from_pretrained(name, **where), transformers.AutoModelForMaskedLM
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
        if tokenizer.mask_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer with words and a mask token")
        if small:
            config.update(SMALL)
        return tokenizer, (models.from_config(config) if small else models.from_pretrained(name, **where)).float()

    with suppress(OSError, ValueError):  # A node that reaches no hub would spend minutes on asking it for news.
        return load(local_files_only=True)
    try:
        return load()
    except (OSError, ValueError) as error:
        raise ddpjobs.UsageError(
            f"cannot load {name} as a masked language model: {str(error).splitlines()[0].rstrip('.')}. Give --model a"
            " folder, or a name on the hub. Where the nodes reach no hub, run `hf download NAME` on the login node."
        ) from None


def cut_into_sequences(text: str, tokenizer: Any, length: int) -> torch.Tensor:
    """Each is framed by the model's own marks. The last is padded."""
    marks = [[] if mark is None else [mark] for mark in (tokenizer.cls_token_id, tokenizer.sep_token_id)]
    if not 2 < length <= tokenizer.model_max_length:
        raise ddpjobs.UsageError(f"--length must be from 3 to {tokenizer.model_max_length} for this model.")
    lines = [" " + " ".join(words) for line in text.splitlines() if (words := line.split())]
    encoded = tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"] if lines else []
    tokens, room = [token for line in encoded for token in line], length - sum(map(len, marks))
    rows = [marks[0] + tokens[first : first + room] + marks[1] for first in range(0, len(tokens), room)]
    if len(rows) < 2:
        raise ddpjobs.UsageError(
            f"the text has {len(tokens)} tokens, too few to train on some and test on others."
            " Give a longer one, or a shorter --length."
        )
    rows[-1] += [tokenizer.pad_token_id] * (length - len(rows[-1]))
    return torch.tensor(rows)


if __name__ == "__main__":
    main()
