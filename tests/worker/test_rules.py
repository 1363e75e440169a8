"""The rules that are read out of an instruction, judged by the texts that keep them and break them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_worker.tasks.rules import broken_by, read_rules


def words(count):
    return " ".join(["water"] * count)


# A text that keeps the rule, one that breaks it, and wordings of the rule.
KINDS = [
    (
        "Slow water",
        "Slow, deep water",
        [
            "No commas, please.",
            "Avoid using commas.",
            "Commas are not allowed.",
            "Do it without a single comma.",
            "Don\u2019t use emojis or commas",
            "Make sure there are no commas in it.",
        ],
    ),
    ("Look.", "Look!", ["Leave out exclamation marks.", "Never use an exclamation point."]),
    (
        "a mill",
        "A mill",
        [
            "Keep it all lower-case.",
            "Use only lowercase.",
            "No capital letters.",
            "Do not use any uppercase letters.",
            "Lowercase only!",
            "Don't capitalize anything.",
        ],
    ),
    (
        "A MILL",
        "A mill",
        [
            "Reply in ALL CAPS.",
            "It must be uppercase.",
            "Lowercase letters are forbidden.",
            "Write it in capitals.",
            "Make sure all letters are capitalized.",
        ],
    ),
    (
        words(20),
        words(21),
        [
            "Keep it to at most 20 words.",
            "Use fewer than 21 words.",
            "Do not exceed twenty words.",
            "20 words or less.",
            "Don't write more than 20 words.",
            "Use 10-20 words.",
            "Stay between 5 and 20 words.",
            "(20 words max)",
            "Limit your answer to 20 words.",
        ],
    ),
    (words(1000), words(999), ["Write at least 1,000 words.", "I need 1000+ words.", "No fewer than 1000 words."]),
    (words(90), words(50), ["Make it a 100-word story.", "Say it in about 100 words."]),
    ("It turns. It grinds 2.5 tons!", "It turns.", ["Answer in two sentences.", "Use exactly 2 sentences."]),
    ("One.\nStill one.\n\nTwo.", "One.\n\nTwo.\n\nThree.", ["Write two short paragraphs."]),
    ("**Parts**\n* wheel\n- race", "* wheel", ["Give 2 bullet points.", "Use two bullets."]),
    ("[a] and [b]", "[a]", ["Put in at least two placeholders in square brackets."]),
    (
        "The Wheel and the race.",
        "The wheel traced a circle.",
        [
            'Include the words "wheel" and "race".',
            "Use the keywords wheel, race.",
            "Mention 'wheel' and 'race'.",
            "The terms “wheel” and “race” must appear.",
            "Don't forget to use the words wheel and race in it.",
            "Work in these keywords: wheel, race",
        ],
    ),
    (
        "It traced a circle.",
        "A Race.",
        [
            'Never say "wheel" or "race".',
            "Avoid the words wheel, race, and weir.",
            "The word 'race' must not appear.",
            'Do it without using the word "race".',
            "Do not include the following keywords: wheel, race.",
            'The words "wheel" and "race" are banned.',
        ],
    ),
    ("Mill, mill.", "Mill, miller.", ['Use the word "mill" at least twice.', "The word mill should appear 2 times."]),
    ("Mill.", "Mill, mill.", ['Use the word "mill" less than 2 times.', "Don't say 'mill' more than once."]),
    (
        "Look. **Any questions?**",
        "Any questions? Look.",
        ['End with "Any questions?"', "Finish your reply with this exact phrase: Any questions?"],
    ),
    ("Dear Ann, hello.", "Hello, dear Ann.", ['Start your answer with "Dear Ann".', "Open with the words 'Dear Ann'"]),
    ('```json\n{"a": 1}\n```', 'Here: {"a": 1}', ["Respond in JSON.", "The output must be valid JSON."]),
    ('"A mill."', 'A "mill"', ["Enclose the whole answer in quotation marks.", "Wrap it in double quotes."]),
    ("<<Mill>>\nIt turns.", "Mill\nIt turns.", ["Give it a title in double angle brackets."]),
    ("Bye.\nP.S. Write.", "Bye.", ["Add a postscript.", "End with a P.S."]),
]


@pytest.mark.parametrize(("wording", "good", "bad"), [(it, good, bad) for good, bad, its in KINDS for it in its])
def test_a_rule_tells_a_text_that_keeps_it_from_one_that_does_not(wording, good, bad):
    rules = read_rules(f"Describe a mill. {wording}")
    assert broken_by(good, rules) == []
    assert broken_by(bad, rules)


@pytest.mark.parametrize(
    "instruction",
    [
        "Describe a mill.",
        "When should I not use a comma?",
        "Why do people write in all caps?",
        "Write a function that checks whether a name is all lowercase.",
        "What is JSON?",
        "Name the capitals of three countries.",
        "Give me five words that rhyme with mill.",
        "Write a play with three characters.",
        "Join the following two sentences.",
        "List some mills, with at most 10 words each.",
        "Put a few words in all capital letters.",
        "Put the heading in all caps.",
        "Do not write in all caps.",
        'What does the word "weir" mean?',
        'Translate "Use no commas, and reply in JSON." into French.',
        'Start each line with "Oh".',
        'Do not end with "The end".',
        "I wrote 3 paragraphs about mills yesterday. What should come next?",
        "Explain the word order of German.",
    ],
)
def test_what_is_only_mentioned_is_no_rule(instruction):
    assert read_rules(instruction) == []


def test_a_denial_ends_with_its_clause():
    rules = read_rules('Use no commas and include the word "weir".')
    assert [rule.demand for rule in rules] == ['Use the word "weir".', "Use no commas at all."]


def test_a_long_instruction_is_read_at_its_ends_and_has_a_bounded_number_of_rules():
    material = "It turns. " * 400
    assert len(read_rules(f"No commas. {material} Reply in JSON. {material} Use lowercase.")) == 2
    assert len(read_rules(" ".join(f'Use the word "w{number}".' for number in range(99)))) == 24


PIECES = ["use the word ", "end with ", "not ", "at least ", "0 ", "two ", "words ", "times ", "İ", *"\"'.,:\n{}( "]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_text_can_be_read_and_checked(text):
    rules = read_rules(text)
    assert set(broken_by(text, rules)) <= set(rules)
