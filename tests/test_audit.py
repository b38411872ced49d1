"""farspan audit."""

import re

import pytest

from files import fetch_from_hub, random_rows, write_rows
from processes import flags, only_error
from reference import write_model


def shares_in(output):
    """The percentages of the lookup and of the search, by split."""
    rows = re.findall(r"^(\d+,\d+)(?: \(yours\))? +([\d.]+)% +([\d.]+)%$", output, re.MULTILINE)
    return {split: (float(lookup), float(search)) for split, lookup, search in rows}


@pytest.fixture
def audited(tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=6)
    return {"model": model, "data": write_rows(tmp_path / "rows.jsonl", random_rows(5))}


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_the_search_recovers_what_the_table_misses(call, audited, engine):
    output = call("audit", *flags(**audited, edge_layers="3,2", engine=engine, samples=4))
    shares = shares_in(output)
    assert list(shares) == ["3,2", "1,2", "2,2"]
    tokens = sum(len(row["input_ids"]) - 1 for row in random_rows(5)[:4])
    assert f"Attacking {tokens} tokens of 4 samples" in output
    assert shares["3,2"][0] < 90
    assert {search for _, search in shares.values()} == {100}
    texts = re.findall(r"^(?:your text|search) +(.*)", output, re.MULTILINE)
    assert texts[0] == texts[1] != texts[2]
    assert "\x1b" not in output
    assert "lower bounds" in output


def test_the_attack_sees_only_what_the_wire_leaves(call, audited):
    output = call("audit", *flags(**audited, activation_wire="int4", max_tokens=3))
    assert "Attacking 9 tokens of 3 samples, with only the starting model and their int4" in output


def test_a_pretrained_model_gives_its_text_away(call, tmp_path):
    model = fetch_from_hub("distilbert/distilgpt2", ["*.json", "*.txt", "*.safetensors"])
    text = "The patient, 54, was admitted on 3 March with chest pain, and went home on Friday."
    data = write_rows(tmp_path / "rows.jsonl", [{"text": text}])
    output = call("audit", *flags(model=model, data=data, edge_layers="1,4", wire="8bit"))
    assert shares_in(output)["1,4"][1] == 100
    assert f'search     "{text[:-1]}' in output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge_layers": "3,3"}, "leave the cloud at least one"),
        ({"samples": 0}, "nothing to attack"),
    ],
)
def test_an_audit_that_could_show_nothing_is_refused(call, audited, changes, message):
    assert message in only_error(call("audit", *flags(**audited | changes), status=2))
