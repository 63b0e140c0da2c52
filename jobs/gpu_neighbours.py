"""A small recurrent model of text, written with and without a wait for the GPU after each operation.

    ddpjobs run gpu-neighbours -n 1 -- --sync every-op    # then: ddpjobs explain RUN
    ddpjobs sweep gpu-neighbours --local --grid sync=every-op,none --grid seed=0,1

Both versions end on the same weights. The default text is Python's language reference, which comes with Python.
"""

import argparse
import codecs
import math
import unicodedata
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import ddpjobs

BYTE_VALUES, NEWLINE = 256, ord("\n")
LENGTH, BATCH, EMBEDDING = 32, 32, 32
MAX_HELD_OUT = 512
MAX_TEXT_BYTES = 2**26


class NextByte(nn.Module):
    """A GRU that reads one byte at a time, and forgets all at the end of a line. Its kernels are many and tiny."""

    def __init__(self, hidden: int, syncs: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, EMBEDDING)
        self.cell = nn.GRUCell(EMBEDDING, hidden)
        self.head = nn.Linear(hidden, BYTE_VALUES)
        self.syncs = syncs

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor | float, Tensor]:
        """The mean loss, the share of right guesses, and the state's mean norm."""
        state = torch.zeros(len(windows), self.cell.hidden_size, device=windows.device)
        losses, norms = [], []
        right: Tensor | float = 0
        for byte, following in zip(windows.T[:-1], windows.T[1:], strict=True):
            state = self.cell(self.embedding(byte), state)
            scores = self.head(state)
            losses.append(F.cross_entropy(scores, following))
            norm, hits, ends = state.detach().norm(dim=1).mean(), scores.argmax(1) == following, following == NEWLINE
            if self.syncs:  # Three waits for each byte. After each, the GPU has nothing to do.
                norms.append(norm.cpu())
                right += hits.sum().item()
                if ends.any():
                    state = state.masked_fill(ends[:, None], 0)
            else:  # The same figures stay on the GPU, and the mask does the deciding.
                norms.append(norm)
                right += hits.sum()
                state = state.masked_fill(ends[:, None], 0)
        return torch.stack(losses).mean(), right / (len(windows) * len(losses)), torch.stack(norms).mean()


def main() -> None:
    args = parse_arguments()
    job = ddpjobs.init()
    windows = cut_into_windows(read_text(args.text))
    count = min(MAX_HELD_OUT, math.ceil(len(windows) / 10))
    batch, pin = BATCH * job.world_size, job.device.type == "cuda"
    train = job.loader(TensorDataset(windows[:-count]), global_batch_size=batch, seed=args.seed, pin_memory=pin)
    held_out = job.loader(TensorDataset(windows[-count:]), global_batch_size=batch, shuffle=False, pin_memory=pin)

    torch.manual_seed(args.seed)
    syncs = args.sync == "every-op"
    model = job.ddp(NextByte(args.hidden, syncs))
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    job.track(model=model, optimizer=optimizer)

    for epoch in job.epochs(args.epochs):
        for (batch,) in job.steps(train, max_steps=args.max_steps):
            loss, accuracy, norm = model(batch.to(job.device, non_blocking=not syncs).long())  # A plain copy waits too.
            job.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            job.log(loss=loss, accuracy=accuracy, state_norm=norm)  # This never waits.

        total, seen = torch.zeros((), device=job.device), 0
        for (batch,) in job.evaluate(held_out):
            total += model(batch.to(job.device).long())[0] * len(batch)
            seen += len(batch)
        job.log(held_out_loss=(held_out_loss := job.mean(total / seen, seen)))
        if job.is_main:
            print(f"epoch {epoch}, step {job.step}: held-out loss {held_out_loss:.4f}")
    job.save("final")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-neighbours", description=__doc__.partition("\n")[0])
    parser.add_argument("--sync", choices=["every-op", "none"], default="none", help="when the host waits for the GPU")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's language reference)")
    parser.add_argument("--hidden", type=int, default=128, help="the size of the state")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--max-steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in ("hidden", "lr", "epochs", "max_steps"):
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be a number above 0, not {value}")
    if args.seed < 0:
        parser.error(f"--seed must be 0 or more, not {args.seed}")
    return args


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        # The topics repeat one another, which would put lines of the training into the held-out text.
        return "\n".join(dict.fromkeys(line.strip() for topic in topics.values() for line in topic.splitlines()))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ddpjobs.UsageError(f"cannot read {path}: {error.strerror}. Give --text a text file.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise ddpjobs.UsageError(f"{path} is over 64 MB, far more than this model can learn. Give a part of it.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        if "\0" not in (text := data.decode("utf-16" if is_wide else "utf-8-sig")):
            return text
    except UnicodeError:
        pass
    raise ddpjobs.UsageError(f"{path} is not plain text in UTF-8. Unpack it, or convert it with iconv.")


def cut_into_windows(text: str) -> Tensor:
    """Rows of UTF-8, each of which begins with the last byte of the one before. Indents and empty lines are dropped."""
    lines = (" ".join(line.split()) for line in unicodedata.normalize("NFC", text).splitlines())
    data = bytearray("\n".join(filter(None, lines)).encode())
    if len(data) <= 2 * LENGTH:
        raise ddpjobs.UsageError(
            f"the text has {len(data)} bytes, too few to train on some and test on others. Give --text a longer one."
        )
    return torch.frombuffer(data, dtype=torch.uint8).unfold(0, LENGTH + 1, LENGTH)


if __name__ == "__main__":
    main()
