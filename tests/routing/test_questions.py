from string import ascii_lowercase, ascii_uppercase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.routing.questions import Question, read_question

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=150)
METALS = Question(("A", "B", "C", "D"), ("Iron", "Cast iron", "Mercury", "A tin alloy"))


@QUICK
@given(
    st.lists(st.sampled_from(["iron", "12.5", "Vitamin D", "none at all", "x + 1"]), min_size=2, max_size=26),
    st.sampled_from(["{}.", "{})", "({})", "[{}]", "{}:", "**{}.**", "- {})"]),
    st.sampled_from([ascii_uppercase, ascii_lowercase, [str(number) for number in range(1, 27)]]),
    st.sampled_from(["\n", " ", "\n\n  "]),
    st.sampled_from(["", "\nAnswer:"]),
)
def test_round_trip(options: list[str], style: str, labels: str, gap: str, ending: str) -> None:
    listed = gap.join(f"{style.format(label)} {option}" for label, option in zip(labels, options, strict=False))
    expected = Question(tuple(label.upper() for label in labels[: len(options)]), tuple(options))
    assert read_question(f"Which one fits?{gap}{listed}{ending}") == expected


@pytest.mark.parametrize("stem", ["Evaluate 1 + 1.", "Each of the following is odd EXCEPT:"])
def test_a_stem_need_not_be_a_question(stem: str) -> None:
    assert read_question(f"{stem}\nA. 1\nB. 2\nAnswer:") == Question(("A", "B"), ("1", "2"))


@pytest.mark.parametrize(
    "prompt",
    [
        "What is 2 + 2?\nA.3\nB.4\nC.5",
        "Evaluate 2 + 2.\nA. 3\nB. 4\nC. 5",
        "What is 2 + 2?\nChoice A: 3\nChoice B: 4\nChoice C: 5",
        "What is 2 + 2?\nChoices: ['3', '4', \"5\"]\nAnswer:",
        "Explain your reasoning. Which is even?\nA. 3\nB. 4\nC. 5",
        "What is 2 + 2?\nA. 3\nB. 4\nC. 5\nThanks!",
        "What is 2 + 2?\nA. 3\nB. 4\nC. 5\n\n### Response:\n",
        "What is 2 + 2?\nA. 3\nB. 4\nC. 5\nReply with A, B, or C.",
        "What is 2 + 2?\n(A) 3\n(B) 4\n(C) 5\nAnswer with (A), (B) or (C).",
        "Write a test of 2 + 2. What does it expect?\nOptions:\nA. 3\nB. 4\nC. 5\nAnswer:",
        "Sam needs 2 days to write a quiz. How long do two take?\nA. 3\nB. 4\nC. 5",
        "Multiple choice.\nDescribe twice two:\nA) 3\nB) 4\nC) 5",
        "Write the answer to this multiple-choice question. List twice two:\nA) 3\nB) 4\nC) 5",
        "Convert IV:\nOptions:\n- 3\n- 4\n- 5\nAnswer: Let's think step by step.",
        "Q: Convert IV. Answer Choices: (a) 3 (b) 4 (c) 5\nA: Let's think step by step.",
        "What is 2 + 2?\nOptions: ['A)3', 'B)4', 'C)5']\nAnswer:",
        "Is 2 + 2 (A) 3, (B) 4 or (C) 5? Reply with one lower case letter.",
        "A. 3\nB. 4\nC. 5\nWhich one is even?",
        "What is 2 + 2?\na ) 3 , b ) 4 , c ) 5",
        "Answer from the following paragraph.\nTom has two pairs. How many shoes has he?\nA. 3\nB. 4\nC. 5",
        "Twice two is A. 3 B. 4 C. 5",
        "Twice two is\nA. 3\nB. 4\nC. 5\nGive your answer and a short explanation.",
    ],
)
def test_wordings(prompt: str) -> None:
    assert read_question(prompt) == Question(("A", "B", "C"), ("3", "4", "5"))


def test_letters_within_an_option_are_not_labels() -> None:
    options = ("C. S. Lewis", "A. A. Milne", "B. Potter", "A or B")
    listed = "".join(f"\n{label}. {option}" for label, option in zip("ABCD", options, strict=True))
    assert read_question(f"Who wrote it?{listed}") == Question(tuple("ABCD"), options)


def test_brackets_within_an_option_are_not_labels() -> None:
    assert read_question("Which point is highest? (1) (0, 1) (2) (1, 2) (3) (2, 3)") == Question(
        ("1", "2", "3"), ("(0, 1)", "(1, 2)", "(2, 3)")
    )


@pytest.mark.parametrize("labels", [tuple("abcdefghijk"), ("i", "ii", "iii", "iv", "v"), ("I", "II", "III", "IV")])
def test_numerals_and_letters_are_told_apart(labels: tuple[str, ...]) -> None:
    question = read_question("Which fits?" + "".join(f"\n({label}) thing" for label in labels))
    assert question.labels == (tuple("ABCDEFGHIJK") if labels[0] == "a" else labels)
    assert [question.named_in(f"The answer is ({label})") for label in labels] == list(range(len(labels)))


def test_bullets_get_letters() -> None:
    assert read_question("Which is a metal?\n- tin\n- wax") == Question(("A", "B"), ("tin", "wax"))


def test_the_last_question_counts() -> None:
    example = "Question: Which is red?\nA. coal\nB. blood\nC. snow\nAnswer: B\n\n"
    assert read_question(f"{example}Question: Which is cold?\nA. ice\nB. fire\nAnswer:") == Question(
        ("A", "B"), ("ice", "fire")
    )
    assert read_question(f"{example}Question: Why is the sky blue?\nAnswer:") is None


@pytest.mark.parametrize(
    "prompt",
    [
        "Write a story with these parts:\nA. a storm\nB. a rescue",
        "Translate into Dutch: a) good morning b) good night",
        "Give me a recipe using:\na) eggs\nb) flour\nc) milk",
        "Tell me a story about\nA. a dog\nB. a cat",
        "Define the following:\n(a) mass\n(b) weight",
        "Convert to base 2:\na) 5\nb) 7\nc) 9",
        "What can I cook with these?\n- eggs\n- flour",
        "Why does this fail?\noptions = ['-v', '-q']\nrun(options)",
        "Can you sort my errands?\n1. bank\n2. baker",
        "I have two queries.\na) What is a lease?\nb) Who holds it?",
        "Create a multiple-choice question like this:\nWhich is wet?\nA. rain\nB. dust",
        "Which fits?\n" + "\n".join(f"{label}. thing" for label in [*ascii_uppercase, "AA"]),
        "Which fits?\n" + "\n".join(f"{number}. thing" for number in range(1, 28)),
        "The edges are (0, 1) (1, 2) (2, 3).\nQ: Is there a cycle?\nA:",
        "Which of these points are on one line? (0, 1) (1, 2) (2, 3)\nAnswer:",
        "Node 0 leads to node 1. Node 1 leads to node 2. Which is the root?\nAnswer:",
        "Edges: A -> B: 1, B -> C: 1.\nQ: How far is C?\nA: 2.\n\nEdges: C -> B: 6.\nQ: How far is B?\nA:",
        "A: B (3), C (1)\nB: C (2)\nC: A (4)\nWhat is the longest cycle?\nAnswer:",
        "C has a road to A.\nC has a road to B.\nWhat is the longest way from C?",
        "Do not use A. Find the longest way from D to B. Be brief.\nAnswer:",
        "The roads are:\n1. Ely-Diss\n2. Diss-Eye\nQ: Find the longest way. Answer in plain text.\nA:",
        "What is the maximum flow?\nAdjacency list:\nA: B, C\nB: C\nC: A",
        "What is the maximum flow?\nD -- A: 5, H -- B: 9",
        "Tides follow the moon [1] and the sun [2]. Which matters more?\nAnswer:",
        "Tides follow the moon. [1] The sun helps. [2] Which matters more?\nAnswer:",
        "[1] Tides follow the moon.\n[2] The sun helps.\nQuestion: What makes tides?\nAnswer:",
        "What makes tides?\nSources:\n[1] Lee, 2020\n[2] Roy, 2021\nAnswer:",
        "What is f(3), if f(1) = 2 and f(2) = 5?\nAnswer:",
        "What is g (3), if g (1) = 2, g (2) = 5?\nAnswer:",
        "x + y = 3 (1)\nx - y = 1 (2)\nFind x.\nAnswer:",
        "Solve the system:\n(1) x + y = 3\n(2) x - y = 1\nAnswer:",
        "Which of equations (1) or (2) is linear?",
        "What do you know of (a) its size and (b) its age?",
        "Which suits a cafe: (A) the bean, or (B) the cup? Your reply must have three paragraphs.",
        "Which should I learn?\nA. Go\nB. Rust\nExplain your choice in at least 300 words.",
        "Which should I learn?\nA. Go\nB. Rust\nGive a two-paragraph answer.",
        "Answer with a poem. Which is the better pet?\n(A) a cat\n(B) a dog",
        "Pick one of these and write a story about it:\nA. a storm\nB. a rescue",
        "Discuss multiple-choice exams, with these headings:\n1. cost\n2. fairness",
        "You will get multiple-choice questions. Follow these rules:\n1. Be brief\n2. Be right",
        "Which fits?\nA. this",
    ],
)
def test_other_lists_are_not_questions(prompt: str) -> None:
    assert read_question(prompt) is None


@pytest.mark.parametrize(
    "form",
    [
        "Which is largest?\nA. {}\nB. {}\nC. {}\nAnswer:",
        "**Which** is largest?\r\n**A.** {}\r\n**B.** {}\r\n**C.** {}\r\nReply with (A), (B) or (C).",
        "Which is largest: (a) {}, (b) {}, or (c) {}?",
        "Which is largest?\n- {}\n- {}\n- {}\nThanks!",
        "Which is largest?\nChoices: ['{}', '{}', '{}']\nAnswer:",
        "Q: Which is red?\n(A) coal\n(B) blood\nA: (B)\n\nQ: Which is largest?\n(A) {}\n(B) {}\n(C) {}\nA:",
        "Much comes first. " * 2_000 + "Which is largest?\n1. {}\n2. {}\n3. {}",
    ],
    ids=lambda form: form[:40],
)
def test_reordering_moves_the_texts_and_nothing_else(form: str) -> None:
    prompt = form.format("x**2", "the sum", "7")
    moved, question = read_question(prompt).reordered([2, 0, 1])
    assert moved == form.format("7", "x**2", "the sum")
    assert question == read_question(moved)
    assert question.reordered([1, 2, 0])[0] == prompt


@pytest.mark.parametrize(
    ("stem", "last"),
    [
        ("Which is a metal?", "All of the above"),
        ("Which is a metal?", "None of these"),
        ("Which is a metal?", "Both A and B"),
        ("Which is a metal?", "(a) or (b)"),
        ("Which is a metal?", "B only"),
        ("Which is a metal?", "Neither"),
        ("Which is Python?", "**kwargs"),
        ("Which is a metal?", "a long option that\ngoes on\nAnswer:"),
        ("I ruled out option B. Which is a metal?", "lead"),
        ("If (A) melts first, which melts last?", "lead"),
        ("Which is heavier than the first option?", "lead"),
    ],
)
def test_options_that_depend_on_their_places_stay(stem: str, last: str) -> None:
    assert read_question(f"{stem}\nA. tin\nB. iron\nC. {last}").reordered([1, 2, 0]) is None


def test_an_order_has_each_option_once() -> None:
    with pytest.raises(ValueError, match="no order of 4 options"):
        METALS.reordered([0, 0, 1, 2])


@pytest.mark.parametrize(
    ("reply", "index"),
    [
        ("The answer is (D)", 3),
        ("C. Mercury", 2),
        ("**Answer:** c", 2),
        ("b", 1),
        ("A", 0),
        ("It has to be cast iron.", 1),
        ("A tin alloy", 3),
        ("The answer is a tin alloy.", 3),
        ("A. Iron is solid, so the correct answer is C.", 2),
        ("A smith would know.", None),
        ("The answer is (A) or (B).", None),
        ("The answer is (A). The answer is (B).", None),
        ("A. Iron\nB. Cast iron\nC. Merc", None),
        ("Either iron or mercury.", None),
        ("It is not mercury.", None),
        ("The answer is (X)", None),
        ("", None),
    ],
)
def test_named_in(reply: str, index: int | None) -> None:
    assert METALS.named_in(reply) == index


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("I", "I"),
        ("I is correct.", "I"),
        ("The answer is (Z)", "Z"),
        ("Answer: x", "X"),
        ("I think it is (Q).", "Q"),
        ("I, for one, would say (Q).", "Q"),
        ("I'm not sure.", None),
        ("A guess would be option W.", "W"),
        ("It was World War I.", "A"),
        ("It was John F. Kennedy.", "B"),
        ("T cells do that.", "C"),
        ("U.S. law", "D"),
        ("The answer is x = 3", "E"),
        ("The answer is I, J or K.", None),
    ],
)
def test_words_are_not_labels_among_26_options(reply: str, label: str | None) -> None:
    options = ("World War I", "John F. Kennedy", "T cells", "U.S. law", "x = 3", *(f"thing{n}" for n in range(21)))
    assert Question(tuple(ascii_uppercase), options).named_in(reply) == (label and ascii_uppercase.index(label))


@QUICK
@given(st.lists(st.sampled_from(["A.", "B.", "(1)", "(2)", "\n", "- ", "?", "answer is"]) | st.text(max_size=4)))
def test_nothing_is_raised(pieces: list[str]) -> None:
    text = " ".join(pieces)
    question = read_question(text) or METALS
    assert question.named_in(text) in (None, *range(len(question.options)))
