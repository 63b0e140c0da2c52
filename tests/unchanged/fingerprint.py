import hashlib
import os
from pathlib import Path


def leave_fingerprint(model):
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    Path(f"{os.environ['OUTPUT']}-{os.environ['RANK']}.sha256").write_text(hashlib.sha256(weights).hexdigest())
