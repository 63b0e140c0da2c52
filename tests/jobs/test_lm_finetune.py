import codecs
import re

import pytest
import tokenizers
import torch
import transformers

import ddpjobs
from jobs.lm_finetune import IGNORED, Masked, cut_into_sequences, load_model, read_text
from tests.support import ROOT

MARKS = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}


@pytest.fixture(scope="module")
def tokenizer():
    """It knows the 500 commonest words of the default text, so that no test needs a hub."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=500, special_tokens=list(MARKS.values()))
    words.train_from_iterator([read_text(None)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=64, **MARKS)


@pytest.mark.release
def test_the_study_trains_on_two_nodes_with_both_remedies_and_saves_the_model(login, tokenizer):
    tokenizer.save_pretrained("model")
    transformers.RobertaConfig(vocab_size=len(tokenizer)).save_pretrained("model")
    args = "--model", "model", "--small", "--length", 32, "--max-steps", 12, "--out", "tuned"
    done = login.run("python", ROOT / "scripts/study_network.py", "--nodes", 2, "--remedies", "both", "--", *args)
    batch, steps, _, _, loss, _ = re.search(r"^2 +both +(.*)", done.stdout, re.MULTILINE)[1].split()
    assert (batch, steps) == ("64", "12")
    assert float(loss) < 5.7  # A guess among 500 words has 6.2.
    assert load_model("tuned", small=False)[1].config.num_hidden_layers == 2


def test_every_token_is_in_one_sequence_and_marks_are_never_hidden(tokenizer):
    text = read_text(None)[:9000]
    sequences = cut_into_sequences(text, tokenizer, 16)
    tokens = sequences[sequences > 2].tolist()
    assert tokens == tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    torch.manual_seed(0)
    inputs, labels = map(torch.stack, zip(*Masked(sequences, tokenizer), strict=True))
    chosen = labels != IGNORED
    assert torch.equal(torch.where(chosen, labels, inputs), sequences)
    assert labels[chosen].min() >= len(MARKS)
    assert (inputs[chosen] == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("data", [b"caf\xc3\xa9\r\n", codecs.BOM_UTF8 + b"caf\xc3\xa9", "café".encode("utf-16")])
def test_a_text_is_read_as_people_save_it(tmp_path, data):
    (path := tmp_path / "text").write_bytes(data)
    assert read_text(path).split() == ["café"]


def test_bad_input_is_refused_with_its_remedy(tmp_path, tokenizer):
    (packed := tmp_path / "text.gz").write_bytes(b"\x1f\x8b\x08\0")
    for mistake, message in [
        (lambda: read_text(tmp_path / "none"), "No such file"),
        (lambda: read_text(packed), "Decompress"),
        (lambda: cut_into_sequences("\n", tokenizer, 16), "0 tokens, too few"),
        (lambda: cut_into_sequences("the", tokenizer, 65), "from 3 to 64"),
        (lambda: load_model(str(tmp_path), small=False), "--model"),
    ]:
        with pytest.raises(ddpjobs.UsageError, match=message):
            mistake()
