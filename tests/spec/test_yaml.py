"""Files as people write and save them, and the positions in the errors."""

import codecs
import re
from pathlib import Path

import pytest
from small_specs import errors_of

from napc.spec import SpecError, find_spec, load_network

TEXT = """\
napc: 1
size: {height: 4, width: 6}
steps: 2
layers:
  - name: fine
    features:
      - {name: image, input: true}
      - name: hidden
        count: 2
        projections:
          p: {from: image, window: 3}
outputs:
  out: fine.hidden
"""
QUOTES = "inside {...} and [...], a value with a comma or a bracket needs quotes"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text, name="s.yaml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def edited(old, new):
    assert old in TEXT
    return write(TEXT.replace(old, new))


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-3", 0.001), ("1.0e3", 1000), ("010", 10), ("0o10", 8), ("0x10", 16), ("+.5", 0.5), ("'1/4'", 0.25)],
)
def test_numbers_follow_yaml_1_2(text, value):
    network = load_network(edited("count: 2", f"bias: {text}"))
    assert network.features["fine.hidden"].bias.fixed.tolist() == [value]


@pytest.mark.parametrize("name", ["on", "off", "no", "yes", "y", "float", "y1", "NAN", "threadIdx", "'null'"])
def test_ordinary_names(name):
    bare = name.strip("'")
    text = TEXT.replace("name: hidden", f"name: {name}").replace("hidden", bare).replace(" p:", f" {bare}:")
    assert list(load_network(write(text)).parameters) == [f"fine.{bare}.{bare}.weights"]


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace("steps: 2", "steps: 2 # étapes, 步").encode(),
        f"%YAML 1.2\n---\n{TEXT}...\n".encode(),
        TEXT.rstrip().encode(),
    ],
    ids=["bom", "crlf", "utf16", "utf16be", "accents", "directive", "no-final-newline"],
)
def test_ways_of_saving_give_the_same_network(data):
    assert repr(load_network(write(data))) == repr(load_network(write(TEXT)))


def test_a_merge_may_be_overridden_and_aliases_share_no_parameters():
    projections = """p: &p {from: image, window: 3}
          q: {window: 5, <<: *p}
          r: {<<: [{window: 2}, *p]}
          s: *p"""
    parameters = load_network(edited("p: {from: image, window: 3}", projections)).parameters
    assert {name.split(".")[2]: p.shape[-1] for name, p in parameters.items()} == {
        "p": 3,
        "q": 5,
        "r": 2,
        "s": 3,
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "count: 2",
            "count: 2\n        count: 3",
            '10:9: "count" is written twice, on lines 9 and 10; keep one',
        ),
        ("count: 2", "count: 2.5", '9:16: "count" must be a whole number or an expression, not 2.5'),
        ("count: 2", "count: 2:1", "9:16: in \"2:1\": ':' cannot stand in an expression"),
        ("count: 2", "bias: .nan", "9:15: this number is not finite in float32"),
        ("count: 2", "bias: [-.inf]", "9:16: this number is not finite in float32"),
        ("count: 2", "bias: " + "9" * 5000, "9:15: this number is not finite in float32"),
        ("count: 2", "cuont: 2", '9:9: unknown key "cuont"; did you mean "count"?'),
        ("count: 2", "zzz: 2", '9:9: unknown key "zzz"; choose from name, input, random,'),
        ("count: 2", "initial: {zzz: 2}", '9:19: unknown key "zzz"; choose from learn, from'),
        ("from: image", "form: image", '11:15: unknown key "form"; did you mean "from"?'),
        ("input: true", "inputs: true", '7:23: unknown key "inputs"; did you mean "input"?'),
        ("input: true", "input: yes", '7:30: "input" must be true or false, not "yes"'),
        ("napc: 1\n", "", '1:1: the key "napc" is missing; add it (the version of the spec language)'),
        ("napc: 1", "napc: 2", '1:7: "napc" must be 1, the only version'),
        ("napc: 1", "napc: true", '1:7: "napc" must be 1, the only version'),
        ("{height: 4, width: 6}", "[4, 6]", '2:7: "size" must be a height and a width, not a list of 2; for'),
        ("name: hidden", "name: a-b", '8:15: "name" must be a name of ASCII letters, digits and _'),
        ("name: hidden", 'name: "hidden\\n"', '8:15: "name" must be a name of ASCII letters, digits and _'),
        ("name: hidden", "name: " + "a" * 129, "8:15: this name is longer than the limit of 128 characters"),
        (" p:", " a*/b:", "11:11: this key must be a name of ASCII letters, digits and _"),
        (
            "window: 3",
            "access: bufered",
            '11:36: "access" must be direct or buffered, not "bufered"; did you',
        ),
        ("window: 3", "weights: binomial(2, 8)", f'11:49: unknown key "8)"; {QUOTES}'),
        ("window: 3", "gain: 0,5", f'11:36: unknown key "5"; {QUOTES}'),
        ("window: 3", "window:3", '11:28: unknown key "window:3"; put a space after the ":"'),
        ("        count", "\tcount", "9:1: a tab cannot indent YAML; use spaces"),
        ("napc: 1", "napc:\N{NO-BREAK SPACE}1", "2:5: this line or the one before has a no-break space"),
        ("napc: 1", "```yaml\nnapc: 1", "1:1: a Markdown fence is not YAML; remove this line"),
        ("        count", "       count", "9:8: did not find expected '-' indicator"),
        ("count: 2", "count: !!python/name:os.getcwd ''", '9:16: the tag "tag:yaml.org,2002:python/name:'),
        ("count: 2", "count: *two", '9:16: no value with the anchor "&two" ends before this alias'),
        ("count: 2", "bias: &loop [*loop]", '9:22: no value with the anchor "&loop" ends before this alias'),
        ("count: 2", "<<: 2", '9:9: "<<" merges mappings'),
        ("count: 2", "[a]: 2", "9:9: a key must be a name"),
        (
            "count: 2",
            "bias: " + "[" * 40 + "]" * 40,
            "9:43: this is nested deeper than the limit of 32 levels",
        ),
        (TEXT, TEXT + "---\n" + TEXT, "14:1: a second YAML document starts here"),
        (TEXT, "", "1:1: the spec is empty; it needs the keys napc, size, steps, layers and outputs"),
        (TEXT, "# nothing\n---\n", "1:1: the spec is empty"),
        (TEXT, "- 1", "1:1: a spec must be a mapping, not a list of 1"),
    ],
    ids=lambda value: re.sub(r"\W+", "_", value)[:24],
)
def test_one_fault_gives_one_error_at_its_place(old, new, message):
    (error,) = errors_of(edited(old, new))
    assert error.startswith(f"s.yaml:{message}")


def test_an_unquoted_bracket_says_to_quote():
    (error,) = errors_of(edited("from: image", "from: image[0]"))
    assert error.startswith("s.yaml:11:26: ")
    assert error.endswith(QUOTES)


def test_text_in_another_encoding():
    (error,) = errors_of(write((TEXT + "# café au lait\n").encode("latin-1")))
    assert re.fullmatch(r"s\.yaml:14:\d: this is not YAML text .*; save the spec as UTF-8", error)


def test_independent_errors_are_reported_together_in_file_order():
    text = TEXT.replace("steps: 2", "steps: 0").replace("fine.hidden", "fine.hiden")
    text = text.replace("count: 2", "cuont: 2").replace("image, window: 3", "imge, transfer: rleu, gain: 1/0")
    assert errors_of(write(text + "steps: 3\n")) == [
        's.yaml:3:8: "steps" is 0; use a whole number from 1 to the limit of 100,000',
        's.yaml:9:9: unknown key "cuont"; did you mean "count"?',
        's.yaml:11:21: layer "fine" has no feature "imge"; did you mean "image"?',
        's.yaml:11:37: unknown name "rleu"; did you mean "relu"?',
        's.yaml:11:49: in "1/0": it divides by zero; check its numbers and constants',
        's.yaml:13:8: layer "fine" has no feature "hiden"; did you mean "hidden"?',
        's.yaml:14:1: "steps" is written twice, on lines 3 and 14; keep one',
    ]


def test_a_flood_of_errors_is_cut_short():
    errors = errors_of(write(TEXT + "".join(f"key{i}: 1\n" for i in range(500))))
    assert len(errors) == 101
    assert errors[-1].endswith("stopped after 100 errors")


def test_aliases_that_expand_too_far():
    levels = "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 10)}]\n" for i in range(12))
    (error,) = errors_of(write("a0: &a0 1\n" + levels))
    assert error.startswith("s.yaml:7:45: the spec expands past the limit of 1,000,000 values")


def test_aliases_that_nest_too_deep():
    levels = "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(2000))
    (error,) = errors_of(write("a0: &a0 1\n" + levels))
    assert error.startswith("s.yaml:33:12: this is nested deeper than the limit of 32 levels")


def test_a_file_that_is_too_large():
    (error,) = errors_of(write(TEXT + "#" * 8 * 2**20))
    assert error.startswith("s.yaml:1:1: the file is over the limit of 8 MB")


@pytest.mark.parametrize(
    ("file", "name"), [("edges.yaml", "edges"), ("3 a*\nb.yaml", "3 a%2A%0Ab"), ("café.v2.yml", "café.v2")]
)
def test_the_default_name_is_the_stem(file, name):
    assert load_network(write(TEXT, file)).name == name


def test_an_error_stays_on_one_line_whatever_the_file_is_called():
    assert errors_of(write("- 1", "a\nb.yaml")) == ["'a\\nb.yaml':1:1: a spec must be a mapping, not a list of 1"]


def test_a_bare_name_is_a_shipped_spec_unless_the_user_has_such_a_file():
    Path("data_matrix").mkdir()
    assert load_network("data_matrix").steps == 10
    assert find_spec("contrast_norm").name == "contrast_norm.yaml"
    assert find_spec(write(TEXT, "contrast_norm")) == Path("contrast_norm")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("contrast_nrom", 'contrast_nrom: no such file; did you mean the shipped spec "contrast_norm"?'),
        ("mine.yaml", "mine.yaml: no such file; check the path, or name a shipped spec: "),
        (".", ".: this is a folder; name a spec's YAML file"),
    ],
)
def test_a_spec_that_is_not_there(name, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        find_spec(name)


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs" / "spec-language.md").read_text(encoding="utf-8")
    network = load_network(write(page.split("```yaml\n")[1].split("```")[0]))
    assert (network.order, network.warnings) == (("fine.clean", "coarse.context"), ())
