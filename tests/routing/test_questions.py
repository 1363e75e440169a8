import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.routing.questions import Question, read_question

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=150)
METALS = Question(("A", "B", "C", "D"), ("Iron", "Cast iron", "Mercury", "A tin alloy"))


@QUICK
@given(
    st.lists(st.sampled_from(["iron", "12.5", "Vitamin D", "none at all", "x + 1"]), min_size=2, max_size=10),
    st.sampled_from(["{}.", "{})", "({})", "[{}]", "{}:", "**{}.**", "- {})"]),
    st.sampled_from(["ABCDEFGHIJ", "abcdefghij", [str(number) for number in range(1, 11)]]),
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
        "Twice two is\nA. 3\nB. 4\nC. 5\nGive your answer and a short explanation.",
    ],
)
def test_wordings(prompt: str) -> None:
    assert read_question(prompt) == Question(("A", "B", "C"), ("3", "4", "5"))


def test_letters_within_an_option_are_not_labels() -> None:
    options = ("C. S. Lewis", "A. A. Milne", "B. Potter", "A or B")
    listed = "".join(f"\n{label}. {option}" for label, option in zip("ABCD", options, strict=True))
    assert read_question(f"Who wrote it?{listed}") == Question(tuple("ABCD"), options)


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
        "Which fits?\n" + "\n".join(f"{label}. thing" for label in "ABCDEFGHIJK"),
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


@QUICK
@given(st.lists(st.sampled_from(["A.", "B.", "(1)", "(2)", "\n", "- ", "?", "answer is"]) | st.text(max_size=4)))
def test_nothing_is_raised(pieces: list[str]) -> None:
    text = " ".join(pieces)
    question = read_question(text) or METALS
    assert question.named_in(text) in (None, *range(len(question.options)))
