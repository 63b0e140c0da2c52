"""Each key's reader, on whatever TOML, a flag or Python can give it."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs import UsageError
from ddpjobs.config.settings import KEYS, Settings

WORDS = ["2", "0", "64", " ", "G", "iB", "a100:", "m", "steps", ":30", "True", "cpu", "Rank", "stop", "pmix", "\n", "-"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=3).map("".join) | st.text(max_size=4)
SCALARS = TEXTS | st.one_of(st.integers(), st.floats(), st.booleans(), st.times(), st.dates(), st.timedeltas())
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(TEXTS, SCALARS, max_size=2)


@given(VALUES)
def test_any_value_is_refused_by_its_key_or_comes_back_from_run_json_the_same(value):
    for key in KEYS:
        try:
            read = Settings().overridden({key: value})
        except UsageError as error:
            read = str(error)
        if isinstance(read, str):
            assert read.startswith(f"{key}: ")
        else:
            assert msgspec.json.decode(msgspec.json.encode(read), type=Settings) == read
            assert read.overridden({key: getattr(read, key)}) == read


@given(st.text(max_size=6), st.sampled_from("\n\r\0\x1b"), st.text(max_size=6))
def test_no_value_can_end_its_line_of_the_sbatch_script(before, character, after):
    value = f"1{before}{character}{after}1"
    for keys in [{"sbatch": {"comment": value}}, {"sbatch": {value: True}}, {"env": {value: "1"}}] + [
        {key: value} for key in KEYS.keys() - {"setup"}
    ]:
        with pytest.raises(UsageError):
            Settings().overridden(keys)


@given(st.integers(0, 10**6), st.sampled_from("KMGTkmgt"), st.sampled_from(["", "B", "b", "iB"]), st.booleans())
def test_a_size_has_one_form_for_slurm(number, unit, ending, is_spaced):
    assert Settings().overridden({"mem": f"{number}{' ' * is_spaced}{unit}{ending}"}).mem == f"{number}{unit.upper()}"
