"""ConceptNet and word vectors, in the forms that people have them."""

import gzip

import numpy as np
import pytest

from ceg_jax import UserError
from ceg_jax.data import graphs
from ceg_jax.data.graphs import RELATIONS, read_graph
from ceg_jax.data.word_vectors import read_word_vectors

EDGES = [("dog", "isa", "pet"), ("null", "relatedto", "nothing"), ("source", "relatedto", "end")]


def assertion(relation, head, tail):
    return f'/a/[/r/{relation}/,{head}/,{tail}/]\t/r/{relation}\t{head}\t{tail}\t{{"dataset": "/d/x", "weight": 1.0}}\n'


OFFICIAL = "".join(
    assertion(*edge)
    for edge in [
        *[("Antonym", "/c/de/hund/n", "/c/de/katze")] * 60,
        ("ExternalURL", "/c/en/dog", "http://example.org/dog"),
        ("IsA", "/c/en/dog/n/wn/animal", "/c/en/pet"),
        ("IsA", "/c/en/dog", "/c/en/pet/n"),
        ("IsA", "/c/en/hot_dog", "/c/en/food"),
        ("RelatedTo", "/c/en/null", "/c/en/nothing"),
        ("RelatedTo", "/c/en/source", "/c/en/end"),
        ("Synonym", "/c/en/dog", "/c/fr/chien"),
    ]
)


def edges(tmp_path, content, name="graph.txt"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    graph = read_graph(str(tmp_path / name))
    return [(graph.words[head], RELATIONS[relation], graph.words[tail]) for head, relation, tail in graph.triples]


@pytest.mark.parametrize(
    "content",
    [
        OFFICIAL,
        "dog\tIsA\tpet\t2\nnull\tRelatedTo\tnothing\t1\nsource\tRelatedTo\tend\t1\ndog\tIsA\tgood pet\t1",
        "dog /r/IsA pet\n\nnull  /r/RelatedTo nothing \nsource /r/RelatedTo end\n",
        "IsA\tdog\tpet\t1\nRelatedTo\tnull\tnothing\t1\nRelatedTo\tsource\tend\t1\n",
        "\ufeffMy graph;;\r\n;;\r\nTail;Head;Relation\r\nPet;Dog;is_a\r\n;;\r\n"
        '"nothing";NULL;RELATED TO\r\nend;source;relatedto',
        ",head,relation,tail\n0,dog,IsA,pet\n1,null,RelatedTo,nothing\n,head,relation,tail\n2,source,RelatedTo,end\n",
        "source,RelatedTo,end\ndog,IsA,pet,\nnull,RelatedTo,nothing",
        "source,head,relation,tail\nwiki,dog,IsA,pet\nwiki,null,RelatedTo,nothing\nwiki,source,RelatedTo,end",
    ],
    ids=["official", "weights", "spaces", "relation first", "spreadsheet", "pandas", "ragged", "provenance"],
)
def test_every_layout_gives_the_same_edges(tmp_path, warnings, content):
    assert edges(tmp_path, content) == EDGES
    assert not warnings()


def test_a_gzipped_file_is_read_and_a_cut_one_refused(tmp_path):
    packed = gzip.compress(OFFICIAL.encode())
    assert edges(tmp_path, packed, "assertions.csv.gz") == EDGES
    with pytest.raises(UserError, match="cut short"):
        edges(tmp_path, packed[:-20], "assertions.csv.gz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a graph"),
        ("Once there was a dog.\n", "not a graph"),
        ("dog,pet,IsA\n", "which cell is the head"),
        ("b,relation,a\npet,IsA,dog\n", "which cell is the head"),
        ("relation,lang,word1,word2\nIsA,en,dog,pet\n", "which cell is the head"),
        ("dog IsA pet\ndog IsA good pet\n", "row 2: the row has 4 cells"),
        ("dog\tIsA\tpet\ncat\tIsA\n", "row 2: the row has 2 cells"),
        ("head,relation,tail\n0,dog,IsA,pet\n", "do not match the header"),
        ("head,relation,tail\ndog,IsA,pet\ntail,relation,head\npet,IsA,cat\n", "row 3: this is another header"),
        ("hot dog\tIsA\tfood\n", "no edge between two single"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        edges(tmp_path, content)


def test_unknown_relations_are_counted(tmp_path, warnings):
    assert edges(tmp_path, "cat,Chases,mouse\ndog,IsA,pet\ndog,Chases,cat\n") == EDGES[:1]
    assert "2 rows are left out" in warnings() and "'Chases'" in warnings()


def test_a_large_graph_is_cached_by_its_content(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(graphs, "CACHED_FROM_BYTES", 0)
    assert edges(tmp_path, "cat,IsA,pet") != edges(tmp_path, "dog,IsA,pet")
    with monkeypatch.context() as patch:
        patch.delattr(graphs, "streamed_lines")
        assert edges(tmp_path, "dog,IsA,pet", "moved.txt") == EDGES[:1]
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-3])
    assert edges(tmp_path, "dog,IsA,pet") == EDGES[:1]


def test_the_released_triples_are_read_whole(shared):
    path = shared / "data/conceptnet/ie_ga_triples.txt"
    rows = {tuple(line.lower().split()) for line in path.read_text().splitlines()}
    assert len(read_graph(str(path)).triples) == sum(head.isalpha() and tail.isalpha() for head, _, tail in rows)


def vectors(tmp_path, content):
    (tmp_path / "glove.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return dict(read_word_vectors(str(tmp_path / "glove.txt"), 2, {"dog", "."}.__contains__))


@pytest.mark.parametrize("header", ["", "3 2\n"])
def test_word_vectors_are_read_for_the_words_that_are_wanted(tmp_path, header):
    found = vectors(tmp_path, f"{header}cat 1 2\n. . . 3 4\n\ndog -0.5 1e-1 \r\n")
    assert list(found) == ["dog"]
    np.testing.assert_allclose(found["dog"], [-0.5, 0.1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no word vectors"),
        ("dog 1 2 3", "followed by 3 values"),
        ("cat 1 2\ndog 1", "row 2"),
        ("dog 0,5 nan", "row 1"),
        ("cat 1 2\ndog 1 2 3", "row 2"),
        ("400000 2\ncat 1 2\ndog 3 4\n", "promises 400,000 words in its first line, and holds 2"),
        ("dog 1 2\ncat 0.", "is cut short"),
        (b"1 2\ndog " + np.float32([0.3, -1.7]).tobytes() + b"\n", "word2vec's binary format, and the text format"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", "fastText's binary format"),
    ],
)
def test_wrong_word_vectors_are_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        vectors(tmp_path, content)


def test_rows_that_are_not_of_single_words_are_counted(tmp_path, caplog):
    caplog.set_level("INFO", "ceg_jax")
    assert edges(tmp_path, "dog,IsA,pet\ncat,IsA,pet.\nguide dog,IsA,dog\n") == EDGES[:1]
    assert "2 rows do not join two single English words, such as row 2: 'cat' and 'pet.'" in caplog.text


def test_a_word_is_the_same_however_its_letters_are_encoded(tmp_path):
    typed = edges(tmp_path, "\uff44\uff4f\uff47,AtLocation,cafe\u0301")
    assert typed == edges(tmp_path, "dog,AtLocation,caf\u00e9")


@pytest.mark.parametrize("header", ["to,r,from", "to,relation,from", "t,r,h", "dst,link,src"])
def test_a_header_gives_the_order_of_the_columns(tmp_path, warnings, header):
    assert edges(tmp_path, f"{header}\npet,IsA,dog\n") == EDGES[:1] and not warnings()


@pytest.mark.parametrize("header", ["o,p,s", "right,link,left"])
def test_a_header_with_unknown_names_is_not_taken_for_an_edge(tmp_path, header):
    with pytest.raises(UserError, match="row 1: it is not clear which cell is the head"):
        edges(tmp_path, f"{header}\npet,IsA,dog\n{header}\npet,IsA,cat\n")


def test_conceptnets_relations_may_come_late_and_the_cache_still_counts_the_others(tmp_path, monkeypatch, warnings):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(graphs, "CACHED_FROM_BYTES", 0)
    content = "".join(f"PersonX causes {n} fires\txWant\tnone\n" for n in range(120)) + "dog\tIsA\tpet\n"
    assert edges(tmp_path, content) == edges(tmp_path, content) == EDGES[:1]
    assert warnings().count("120 rows are left out") == 2


def test_a_word_that_is_not_utf8_or_is_an_odd_space_is_passed_over(tmp_path):
    found = vectors(tmp_path, b"4 2\npi\xf1ata 1 2\n\xc2\xa0 5 6\ndog\xc2\xa0days 7 8\ndog 3 4\n")
    assert {word: vector.tolist() for word, vector in found.items()} == {"dog": [3, 4]}
