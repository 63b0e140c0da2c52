"""Fine-tunes a masked language model on a text file. The gradients are large, so the network is the bottleneck.

    ddpjobs run lm-finetune -n 2 -- --small
    ddpjobs submit lm-finetune -N 2 --wait -- --text corpus.txt --compress fp16 --sync-every 32

The model comes from the Hugging Face Hub, or from a directory. If your nodes have no internet access, first run this
on the login node: hf download FacebookAI/roberta-base

The last tenth of the text, up to 64 sequences, is held out. The job logs loss and held_out_loss.
"""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

import ddpjobs

MASKED_SHARE = 0.15
IGNORED = -100
"""The label of a token that the loss ignores."""
MAX_HELD_OUT = 64
MAX_TEXT_BYTES = 2**28
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}

Sample = tuple[torch.Tensor, torch.Tensor]


class Masked(Dataset[Sample]):
    """Masks tokens of each sequence, as in BERT. `job.loader` seeds the random numbers."""

    def __init__(self, sequences: torch.Tensor, tokenizer: Any) -> None:
        self.sequences = sequences
        self.mask = tokenizer.mask_token_id
        self.vocab_size = len(tokenizer)
        self.special = torch.tensor(tokenizer.all_special_ids)

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> Sample:
        tokens = self.sequences[index]
        chosen = (torch.rand(tokens.shape) < MASKED_SHARE) & ~torch.isin(tokens, self.special)
        draw = torch.rand(tokens.shape)
        hidden = torch.where(draw < 0.8, self.mask, torch.randint(self.vocab_size, tokens.shape))
        return torch.where(chosen & (draw < 0.9), hidden, tokens), torch.where(chosen, tokens, IGNORED)


def main() -> None:
    args = parse_arguments()
    job = ddpjobs.init()
    try:
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ddpjobs.UsageError(f"cannot create {args.out}: {error.strerror}. Choose another --out.") from None
    torch.manual_seed(args.seed)
    with job.span("load"):
        text = read_text(args.text)
        tokenizer, network = load_model(args.model, args.small)
        sequences = cut_into_sequences(text, tokenizer, args.length)
    count = min(MAX_HELD_OUT, max(1, len(sequences) // 10))
    masked = Masked(sequences[-count:], tokenizer)
    held_out = [masked[index] for index in range(count)]
    train = Masked(sequences[:-count], tokenizer)

    torch.manual_seed(args.seed + 1 + job.rank)  # Dropout differs by rank.
    model = job.ddp(network.train(), compress=args.compress, sync_every=args.sync_every)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr or (1e-3 if args.small else 5e-5))
    batch_size = args.batch * job.world_size
    train_loader = job.loader(train, global_batch_size=batch_size * args.accumulate, seed=args.seed)
    held_out_loader = job.loader(held_out, global_batch_size=batch_size, shuffle=False)
    job.track(model=model, optimizer=optimizer)

    def loss_of(tokens: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The mean loss over the masked tokens, and their number, which is counted on the host to avoid a sync."""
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
            raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
        return int(text)

    parser = argparse.ArgumentParser("lm-finetune", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="FacebookAI/roberta-base", help="Hub name or path (default: %(default)s)")
    parser.add_argument("--small", action="store_true", help="train a tiny two-layer version of the model from scratch")
    parser.add_argument("--text", type=Path, help="a text file of up to 256 MB (default: Python's language reference)")
    parser.add_argument("--length", type=positive, default=128, help="tokens per sequence (default: 128)")
    parser.add_argument("--batch", type=positive, default=8, help="sequences per rank and forward pass (default: 8)")
    parser.add_argument("--accumulate", type=positive, default=1, help="batches per optimizer step (default: 1)")
    parser.add_argument("--compress", choices=["fp16", "bf16"], help="send gradients in 16 bits (default: 32 bits)")
    parser.add_argument("--sync-every", type=positive, help="steps that each node trains by itself (default: none)")
    parser.add_argument("--epochs", type=positive, default=1, help="default: 1")
    parser.add_argument("--max-steps", type=positive, help="stop after this many steps (default: no limit)")
    parser.add_argument("--lr", type=float, help="learning rate (default: 5e-5, or 1e-3 with --small)")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--out", type=Path, help="directory for save_pretrained (default: the model is not exported)")
    return parser.parse_args()


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ddpjobs.UsageError(f"cannot read {path}: {error.strerror}. Set --text to a text file.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise ddpjobs.UsageError(
            f"{path} is larger than 256 MB, and every rank would load all of it. Use a part of the file."
        )
    with suppress(UnicodeError):
        if "\0" not in (text := data.decode(json.detect_encoding(data))):
            return text
    raise ddpjobs.UsageError(f"{path} is not UTF-8 or UTF-16 text. Decompress it, or convert it with iconv.")


def load_model(name: str, small: bool) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError:
        raise ddpjobs.UsageError("lm-finetune needs transformers. Install the `jobs` extra: ddpjobs[jobs].") from None
    transformers.logging.disable_progress_bar()

    def load(**options: Any) -> tuple[Any, Any]:
        models = transformers.AutoModelForMaskedLM
        config = transformers.AutoConfig.from_pretrained(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        if tokenizer.mask_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("its tokenizer has no vocabulary or no mask token")
        if small:
            config.update(SMALL)
        return tokenizer, (models.from_config(config) if small else models.from_pretrained(name, **options)).float()

    with suppress(OSError, ValueError):  # Try the cache first: an offline node would spend minutes on retries.
        return load(local_files_only=True)
    try:
        return load()
    except (OSError, ValueError) as error:
        raise ddpjobs.UsageError(
            f"cannot load {name} as a masked language model: {str(error).splitlines()[0].rstrip('.')}. Set --model to"
            " a directory or a Hub name. If the nodes are offline, first run `hf download NAME` on the login node."
        ) from None


def cut_into_sequences(text: str, tokenizer: Any, length: int) -> torch.Tensor:
    """Each sequence starts and ends with the model's special tokens. The last one is padded."""
    special = [[] if mark is None else [mark] for mark in (tokenizer.cls_token_id, tokenizer.sep_token_id)]
    if not 2 < length <= tokenizer.model_max_length:
        raise ddpjobs.UsageError(f"--length must be from 3 to {tokenizer.model_max_length} for this model.")
    lines = [" " + " ".join(words) for line in text.splitlines() if (words := line.split())]
    encoded = tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"] if lines else []
    tokens = [token for line in encoded for token in line]
    room = length - sum(map(len, special))
    rows = [special[0] + tokens[first : first + room] + special[1] for first in range(0, len(tokens), room)]
    if len(rows) < 2:
        raise ddpjobs.UsageError(
            f"the text has {len(tokens)} tokens, too few for a training and a held-out set."
            " Use a longer --text, or a shorter --length."
        )
    rows[-1] += [tokenizer.pad_token_id] * (length - len(rows[-1]))
    return torch.tensor(rows)


if __name__ == "__main__":
    main()
