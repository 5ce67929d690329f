"""Treebanks, sentences and tasks with trees; scoring against them, and `parse`."""

import json
from random import Random

import conllu
import numpy as np
import pytest
from nltk import Tree

import tarry
from tarry import TarryError
from tarry.data.reading import ReadingSettings
from tarry.data.sentences import sentence_rows, split_into_sentences
from tarry.data.sources import TextSource
from tarry.data.tasks import find_task
from tarry.data.tasks.listops import ListOps
from tarry.data.tasks.logic import Logic
from tarry.data.tokenizer_training import train_words
from tarry.data.tokenizing import byte_tokenizer, token_blocks
from tarry.data.tree_windows import TREE_BITS, tree_entries
from tarry.data.treebank import Sentence
from tarry.data.words import split_sentences
from tarry.evaluation.tree_scores import CONSTITUENCY_BASELINES, DEPENDENCY_BASELINES, attachment_scores, span_scores
from tarry.structure.trees import ROOT

PENN = """*x*x*x*x*x*x*
*x*  A header (1990)  *x*

( (S
    (NP-SBJ (NP (NNP Acme) (NNP Corp.)) (, ,) (NP (-NONE- *T*-1)))
    (VP (VBD did) (RB n't) (VP (VB pay) (NP ($ $) (CD 3.5) (CD million) (-NONE- *U*))))
    (. .)))
(X (X a) (X b)) (S (NP the dog) barks !)
((S (. ?)))
"""
UNIVERSAL = """# newdoc
# text = Vámonos al mar.
1-2\tVámonos\t_\t_\t_\t_\t_\t_\t_\t_
1\tVamos\tir\tVERB\t_\tMood=Imp\t0\troot\t_\t_
2\tnos\t_\tPRON\t_\t_\t1\tobj\t_\t_
2.1\tvamos\t_\tVERB\t_\t_\t_\t_\t1:conj\t_
3\t-\t_\tPUNCT\t_\t_\t1\tpunct\t_\t_
4\tNew York\t_\tPROPN\t_\t_\t3\tobl\t_\t_
5\t#\t_\tSYM\t_\t_\t4\tdep\t_\tSpaceAfter=No


1\tYes\t_\t_\t_\t_\t_\t_\t_\t_"""
ROW = "{}\tword\t_\tX\t_\t_\t{}\tdep\t_\t_\n"


def source_of(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return TextSource(path, ReadingSettings(read_trees=True))


def sentences_of(path, text):
    return list(source_of(path, text).treebanks[0].sentences())


@pytest.mark.parametrize("save", [str, lambda text: text.replace("\n", "\r\n").encode("utf-16")])
def test_treebanks_are_read_without_punctuation_or_empty_elements(save, tmp_path):
    assert sentences_of(tmp_path / "a.MRG", save(PENN)) == [
        Sentence(["Acme", "Corp.", "did", "n't", "pay", "3.5", "million"], {(0, 7), (0, 2), (2, 7), (4, 7), (5, 7)}),
        Sentence(["a", "b"], {(0, 2)}),
        Sentence(["the", "dog", "barks"], {(0, 3), (0, 2)}),
    ]
    assert sentences_of(tmp_path / "a.conllu", save(UNIVERSAL)) == [
        Sentence(["Vamos", "nos", "New York", "#"], heads=[ROOT, 0, 0, 2]),
        Sentence(["Yes"]),
    ]


@pytest.mark.parametrize(
    ("noun", "verb", "mark"),
    [("NN", "VBZ", ","), ("N", "V", "Punc"), ("NC", "V", "PONCT"), ("Nc", "Vm", "Fc"), ("_",) * 3],
)
def test_punctuation_is_left_out_under_any_tag_set(noun, verb, mark, tmp_path):
    tokens = [
        ("«", mark, 3),
        ("Zoë", noun, 3),
        ("lit", verb, 0),
        ("-LRB-", mark, 3),
        ("Proust", noun, 4),
        ("…", mark, 3),
    ]
    leaves = [f"({tag} {word})" for word, tag, _ in tokens]
    tree = "(S {} {} (VP {} {} {}) {})".format(*leaves)
    assert sentences_of(tmp_path / "a.mrg", tree) == [Sentence(["Zoë", "lit", "Proust"], {(0, 3), (1, 3)})]
    rows = "".join(f"{n}\t{word}\t_\t{tag}\t_\t_\t{head}\n" for n, (word, tag, head) in enumerate(tokens, 1))
    assert sentences_of(tmp_path / "a.conll", rows) == [Sentence(["Zoë", "lit", "Proust"], heads=[1, ROOT, 1])]


def test_a_penn_tag_outranks_a_tokens_spelling(tmp_path):
    assert sentences_of(tmp_path / "a.mrg", "(NP (NNS cats) (POS ') (SYM /) (NFP o_o))")[0].words == ["cats", "'", "/"]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.conllx", "", "{id} {word} _ _ {tag} _ {head} dep _ _"),
        ("a.conllu", "", "{id} {word} _ {tag} _ _ {head} dep _ _ pay.01 A0"),
        ("a.conllup", "# global.columns = ID HEAD XPOS FORM MY:NOTE\n", "{id} {head} {tag} {word} *"),
        ("a.conllu", "#global.columns=ID FORM UPOS HEAD\n\n", "{id} {word} {tag} {head}"),
        ("a.conll09", "", "{id} {word} _ _ {tag} NN _ _ {head} 0 dep dep _ _"),
        ("a.conll", "", "{id} {word} _ _ _ {tag} num=sg num=sg {head} _ dep _ Y pay.01 A0"),
    ],
)
def test_dependencies_are_read_in_any_layout_of_columns(name, header, row, tmp_path):
    tokens = enumerate([("We", "PRP", 2), ("pay", "VBP", 0), ("US$", "$", 2), ("5", "CD", 3)], 1)
    rows = "".join(row.format(id=n, word=word, tag=tag, head=head) + "\n" for n, (word, tag, head) in tokens)
    text = header + 2 * (rows.replace(" ", "\t") + "\n")
    assert sentences_of(tmp_path / name, text) == 2 * [Sentence(["We", "pay", "5"], heads=[1, ROOT, 1])]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.mrg", "(S (X a))\n(S (X a)\n(S (X b))\n", "line 2: a bracket is never closed"),
        ("a.mrg", "(S (X a))\n\n(S (X a)))\n", "line 3: it closes more"),
        ("a.mrg", "(S (X a))\nplain text\n", "line 2: it does not start with a bracket"),
        ("a.mrg", "(S (X a)) stray\n", "line 1"),
        ("a.mrg", "(S (X a)))((S (X a))\n", "line 1"),
        ("a.mrg", "(S " + "(X a) " * 513 + ")", "513 words, and the limit is 512"),
        ("a.mrg", "(S (. .))", "no sentence with a word"),
        ("a.conllu", ROW.format(1, 0) + ROW.format(1, 0), "a blank line is missing"),
        ("a.conllu", ROW.format(1, 0) + "\n" + ROW.format(1, 7), "line 3: it has no word 7"),
        ("a.conllu", ROW.format(1, "x"), "line 1: Failed parsing field 'head'"),
        ("a.conllup", "# global.columns = FORM HEAD\nword\t0\n", "does not name both ID and FORM"),
        ("a.conllu", "1\tword\t_\n", "too few columns"),
        ("a.conllu", ROW.format(1, 2) + ROW.format(2, 2).replace("X", "PUNCT"), "cycle"),
    ],
)
def test_a_broken_treebank_is_named_with_its_line(name, text, message, tmp_path):
    with pytest.raises(TarryError, match=f"{name}.*{message}"):
        source_of(tmp_path / name, text)


def test_a_decoder_reads_a_treebanks_markup_unless_it_is_asked_not_to(trained, treebank, tmp_path):
    path = treebank / "trees.mrg"
    words = "".join(" ".join(Tree.fromstring(line).leaves()[:-1]) + "\n" for line in path.read_text().splitlines())
    (tmp_path / "markup.txt").write_text(path.read_text())
    (tmp_path / "words.txt").write_text(words)
    assert tarry.evaluate(trained, path) == tarry.evaluate(trained, tmp_path / "markup.txt")
    assert tarry.evaluate(trained, path, read_trees=True) == tarry.evaluate(trained, tmp_path / "words.txt")


def test_a_word_may_end_in_a_backslash(tmp_path):
    assert sentences_of(tmp_path / "a.mrg", rb"(S (N a\) (N b))") == [Sentence(["a\\", "b"], {(0, 2)})]


def test_a_run_is_identified_by_its_trees_too(tmp_path):
    left, right = (source_of(tmp_path / "a.mrg", x).fingerprint() for x in ("(S (X a b) c)", "(S a (X b c))"))
    assert left != right


def test_the_word_tokenizer_follows_the_penn_treebank(tmp_path):
    text = "Mr. Smith’s dog didn't pay $3.50, or 1,000%. It barked!\n\n  The U.S. agreed.\n"
    tokenizer = train_words(source_of(tmp_path / "a.txt", 2 * text + "once"), 100)
    tokens = " ".join(map(tokenizer.backend.id_to_token, tokenizer.encode(text + "once")))
    assert tokens == "mr smith 's dog did n't pay N or N % it barked \n the u.s agreed \n <unk>"
    assert split_sentences("Mr. Smith didn't pay 3.50. It barked! Yes") == [
        ["Mr", ".", "Smith", "did", "n't", "pay", "3.50", ".", "It", "barked", "!"],
        ["Yes"],
    ]
    assert train_words(TextSource(tmp_path / "a.txt"), 5).vocab_size == 5


@pytest.mark.parametrize("words", [True, False])
def test_trees_come_with_the_ids_of_the_plain_text(words, tmp_path):
    source = source_of(tmp_path / "a.mrg", 2 * PENN)
    tokenizer = train_words(source, 100) if words else byte_tokenizer()
    entries = list(tree_entries(source.treebanks, tokenizer))
    assert (np.concatenate(entries) >> TREE_BITS).tolist() == np.concatenate(
        [*token_blocks(source, tokenizer)]
    ).tolist()
    expected = [0, 1, 2, 1, 2, 1, 1, 7] if words else [0, 1, 1, 3]  # The bytes " b" form a constituent.
    assert (entries[0 if words else 1] % 2**TREE_BITS).tolist() == expected


def test_sentences_are_rows_whatever_the_blocks_and_a_batch_has_like_lengths():
    tokenizer = byte_tokenizer()
    ids = np.array(tokenizer.encode("ab\n\ncdefghi\nj"))
    for blocks in ([ids], np.split(ids, len(ids)), np.split(ids, [3, 6])):
        rows = sentence_rows(blocks, tokenizer, 5, None)
        assert [tokenizer.decode(row[:, 0].tolist()) for row in rows] == ["ab", "cdefg", "hi", "j"]
    ids = np.array(tokenizer.encode("".join("x" * length + "\n" for length in range(1, 106))))
    training, _ = split_into_sentences(ids, tokenizer, 200, 0.05, 1)
    lengths = [(training.batch(step, 10, 0)[..., 0] >= 0).sum(1).tolist() for step in range(10)]
    assert sorted(lengths) == np.arange(1, 101).reshape(10, 10).tolist() != lengths


def test_scores_follow_the_papers_protocol():
    sentences = [
        Sentence(list("abcd"), {(0, 4), (0, 2), (2, 4)}),
        Sentence(list("abc"), {(0, 3)}),
        Sentence(["a", "b"]),
    ]
    trees = [CONSTITUENCY_BASELINES["right"](len(x.words), None) for x in sentences]
    assert span_scores(trees, sentences) == {"f1": 25, "corpus_f1": 40, "short_f1": 25}
    assert CONSTITUENCY_BASELINES["balanced"](4, None) == sentences[0].spans
    assert CONSTITUENCY_BASELINES["left"](4, None) == {(0, 2), (0, 3), (0, 4)}
    assert len(CONSTITUENCY_BASELINES["random"](9, Random(0))) == 8
    sentence = Sentence(list("abcd"), heads=[1, ROOT, 3, 1])
    scores = [attachment_scores([make(4, None)], [sentence]) for make in list(DEPENDENCY_BASELINES.values())[:2]]
    assert [list(x.values()) for x in scores] == [[0, 50], [50, 50]]


def test_listops_has_the_published_values_lengths_and_trees():
    task = find_task("task:listops")
    names = {"<": "min([", ">": "max([", "~": "median([", "+": "sum_mod([", "]": "]),"}
    functions = {"median": lambda x: int(np.median(x)), "sum_mod": lambda x: sum(x) % 10}
    for level in task.levels:
        for example in task.held_out(level, "test", 20):
            (text,) = task.sequences(example.prompt)
            assert 10 * level - 10 < len(text) <= 10 * level
            assert eval("".join(names.get(x, f"{x},") for x in text), functions) == (int(example.answer),)
            assert len(task.spans(text)) == len(text) - 1
    assert "".join(ListOps.read("[MAX 2 9 [MIN 4 7 ] 0 ]")[1]) == ">29<47]0]"
    assert ListOps.spans(">2<47]]") == {(0, 2), (2, 4), (2, 5), (2, 6), (0, 6), (0, 7)}
    assert Logic.spans("(a(&b))") == {(0, 2), (2, 4), (2, 5), (2, 6), (0, 6), (0, 7)}


def test_published_logic_is_a_fixed_set_with_natural_frequencies():
    task = find_task("task:published-logic,pairs=20000")
    training = [example for step in range(20) for example in task.draw_batch(Random(step), 100)]
    test = [example for level in task.levels for example in task.held_out(level, "test", 10**6)]
    assert len(set(test)) == len(test)
    assert not set(test) & set(training)
    levels = np.bincount([max(sum(map(side.count, "&|~")) for side in x.text.split(",")) for x in training])
    assert len(levels) == 7
    assert levels[3] > 1.3 * levels[1]


@pytest.fixture(scope="module")
def parsers(treebank):
    tokenizer = train_words(TextSource(treebank / "trees.mrg", ReadingSettings(read_trees=True)), 100)
    return {method: tarry.build(method, width=16, tokenizer=tokenizer) for method in ("on-lstm", "som", "udgn")}


TEXT = "The old cat (a big one) sees the tea, and Zoë likes rain. Owls don't see the dog!\nYes"


@pytest.mark.parametrize("method", ["on-lstm", "som", "udgn"])
def test_a_parse_is_a_treebank_on_which_its_model_scores_100(method, parsers, cli, tmp_path):
    parsers[method].save(tmp_path / "model")
    status, printed, _ = cli("parse", tmp_path / "model", TEXT, "--out", tmp_path / "trees.svg")
    path = tmp_path / ("a.conllu" if method == "udgn" else "a.mrg")
    path.write_text(printed, "utf-8")
    if method == "udgn":
        words = [[token["form"] for token in sentence] for sentence in conllu.parse(printed)]
    else:
        words = [Tree.fromstring(line).leaves() for line in printed.replace("-LRB-", "[").splitlines()]
    assert (status, [len(x) for x in words]) == (0, [17, 7, 1])
    assert "Zoë" in (tmp_path / "trees.svg").read_text("utf-8")

    result = json.loads(cli("eval", tmp_path / "model", "--data", path, "--json")[1])
    assert result["attachment" if method == "udgn" else "f1"] == 100
    table = cli("eval", tmp_path / "model", "--data", path)[1]
    assert all(name in table for name in [*result["parsing"]["readouts"], "random (baseline)"])
    for readout in result["parsing"]["readouts"]:
        assert tarry.parse(parsers[method], TEXT, readout=readout)[1]["words"] == [
            "Owls",
            "do",
            "n't",
            "see",
            "the",
            "dog",
            "!",
        ]


def test_the_other_kind_of_treebank_gives_a_loss_and_a_notice(parsers, treebank, caplog):
    result = tarry.evaluate(parsers["udgn"], treebank / "trees.mrg", max_tokens=50)
    assert (result.attachment, result.parsing, result.bits_per_byte) == (None, None, None)
    assert "udgn induces dependencies" in caplog.text


def test_a_parse_prints_no_control_character(parsers):
    for model in parsers.values():
        assert "\x1b" not in tarry.parse(model, "the \x1b[31m cat")[0]["tree"]


def test_a_task_model_parses_the_published_spelling_and_is_scored_on_true_trees():
    model = tarry.build("ordered-memory", width=8, tokenizer=byte_tokenizer())
    (parse,) = tarry.parse(model, "[MAX 2 9 [MIN 4 7 ] 0 ]")
    assert Tree.fromstring(parse["tree"]).leaves() == ["[MAX", "2", "9", "[MIN", "4", "7", "]", "0", "]"]
    result = tarry.evaluate(model, "task:listops,levels=1,examples=30")
    assert result.parsing["sentences"] == 30
    assert result.parsing["baselines"]["left"]["f1"] > 60 > result.parsing["baselines"]["right"]["f1"]
