import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cb_transformers import Concept, ConceptSet

REVIEWS = {"bad": ["Slow.", {"name": "loud", "description": "It is très noisy."}], "good": ["loud", "Tasty."]}


def test_a_concept_under_two_classes_is_one_concept():
    concepts = ConceptSet(REVIEWS)
    assert concepts.names == ["Slow.", "loud", "Tasty."]
    assert concepts.descriptions == ["Slow.", "It is très noisy.", "Tasty."]
    assert concepts["loud"] == concepts[1] == Concept("loud", "It is très noisy.", ("bad", "good"))
    assert "loud" in concepts
    assert "quiet" not in concepts
    assert ConceptSet(concepts) == concepts


@pytest.mark.parametrize(
    ("concepts", "message"),
    [
        ([], "no concepts"),
        (["ok", " "], "name is empty"),
        ("concepts.txt", "ConceptSet.load"),
        ({"a", "b"}, "Expected a list"),
        ({"bad": "Slow."}, "under the class 'bad'"),
        ([3], "got 3"),
        ([{"name": "a", "descripton": "b"}], "descripton"),
        ([{"name": "a", "description": "b"}, {"name": "a", "description": "c"}], "two descriptions"),
    ],
)
def test_a_malformed_list_is_refused_with_its_cause(concepts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ConceptSet(concepts)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "no\n1984\ncafé\n"),
        ("c.txt", "\ufeff\r\n no \r\n\r\n1984\r\ncafé\r\nno"),
        ("c.JSON", '\ufeff["no", 1984, {"Name": "caf\\u00e9"}]'),
        ("c.yml", "# typed\n- no\n- 1984\n- name: café\n  description:\n"),
    ],
)
def test_files_as_people_save_them_give_the_same_concepts(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert ConceptSet.load(tmp_path / name) == ConceptSet(["no", "1984", "café"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", "café".encode("cp1252"), "`encoding`"),
        ("c.txt", b"\n\n", "no concepts"),
        ("c.json", b'["a",', "line 1"),
        ("c.json", b'{"bad": ["a"], "bad": ["b"]}', "'bad' appears twice"),
        ("c.yaml", b"bad: [a]\nbad: [b]", "'bad' appears twice"),
        ("c.yaml", b"slow\nloud", "Start each"),
        ("c.yaml", b"- note: it is slow", "note"),
        ("c.json", b"[" * 100_000, "nesting"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_is_named_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        ConceptSet.load(tmp_path / name)


names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=6).filter(str.strip) | st.sampled_from(
    ["a", "b", "no", "1"]
)
lists = st.lists(
    names | st.builds(lambda name: {"name": name, "description": f"About {name.strip()}."}, names),
    min_size=1,
    max_size=4,
)


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
@given(content=lists | st.dictionaries(names, lists, min_size=1, max_size=3))
@example(content={"a": ["x"], "b": ["x"], "c": ["x", "y"], "d": []})
def test_a_saved_set_loads_as_itself(suffix, tmp_path_factory, content):
    path = tmp_path_factory.mktemp("concepts") / f"c{suffix}"
    ConceptSet(content).save(path)
    assert ConceptSet.load(path) == ConceptSet(content)


def test_a_text_file_is_written_only_if_it_can_hold_everything(tmp_path):
    path = tmp_path / "c.txt"
    ConceptSet(["a", "b"]).save(path)
    with pytest.raises(ValueError, match="cannot hold"):
        ConceptSet(REVIEWS).save(path)
    assert path.read_text() == "a\nb\n"


def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    resource = pytest.importorskip("resource")
    ConceptSet(["old"]).save(file := tmp_path / "concepts.txt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="which is as it was"):
            ConceptSet(map(str, range(100))).save(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (ConceptSet.load(file).names, list(tmp_path.iterdir())) == (["old"], [file])
